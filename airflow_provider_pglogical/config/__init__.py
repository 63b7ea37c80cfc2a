"""What the user declares: the pipeline, its tables and its sinks."""
