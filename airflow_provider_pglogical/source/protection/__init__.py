"""Keep hashed and excluded columns, and excluded tables, from being stored in clear."""
