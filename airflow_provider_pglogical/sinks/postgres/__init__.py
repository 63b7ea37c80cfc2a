"""Tables in another PostgreSQL database."""
