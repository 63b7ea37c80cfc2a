"""What the catalog says of a table, and which of its changes can be followed."""
