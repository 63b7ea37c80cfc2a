"""From PostgreSQL's text to the values of a sink, and back."""
