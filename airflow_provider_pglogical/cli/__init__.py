"""The `airflow pglogical` commands."""
