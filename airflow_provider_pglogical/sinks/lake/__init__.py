"""What Iceberg and Delta tables share."""
