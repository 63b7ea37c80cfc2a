"""From the log's chunks to typed Arrow records. Nothing here needs a JVM."""
