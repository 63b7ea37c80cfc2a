"""From the log's chunks to DataFrames: decode, convert and fold."""
