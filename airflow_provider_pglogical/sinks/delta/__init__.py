"""Delta Lake tables, without a JAR. Tasks write the files, and the driver the log's next entry."""
