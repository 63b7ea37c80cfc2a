"""The former place of these names, until their last importers have moved."""

from airflow_provider_pglogical.bound_pipeline import BoundPipeline, open_log
from airflow_provider_pglogical.plan.failures import raise_failures

__all__ = ["BoundPipeline", "open_log", "raise_failures"]
