"""What runs in a Spark driver."""
