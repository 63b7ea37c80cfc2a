"""Moved to `airflow_provider_pglogical.wording`."""

from airflow_provider_pglogical.wording import counted, duration, moment, size, some, with_file

__all__ = ["counted", "duration", "moment", "size", "some", "with_file"]
