"""Starting a Spark job."""
