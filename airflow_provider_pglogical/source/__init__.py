"""PostgreSQL as a source: catalog, slot, publication, capture and snapshot."""
