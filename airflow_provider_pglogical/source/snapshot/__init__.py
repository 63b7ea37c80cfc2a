"""Copy tables from the source into the log, as bases."""
