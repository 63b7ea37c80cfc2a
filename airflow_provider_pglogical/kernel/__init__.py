"""From the log's files and a sink's stored rows to edits: Arrow in, Arrow out, and no Spark."""
