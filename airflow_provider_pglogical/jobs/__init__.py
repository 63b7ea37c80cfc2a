"""The script that a launcher gives Spark."""
