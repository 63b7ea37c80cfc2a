"""Moved to `plan.ranges` and `config.edges`."""

from airflow_provider_pglogical.config.edges import Edge
from airflow_provider_pglogical.plan.ranges import Range, position

__all__ = ["Edge", "Range", "position"]
