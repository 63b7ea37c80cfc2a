"""The newest declaration of the pipeline, which a run with an older one obeys.

With a versioned DAG bundle, a run that is cleared runs its own old code. So does a task that was
under way when the DAG file changed. Declarations are ordered by time and not by content, so going
back to an earlier file on purpose is a new declaration like any other.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from airflow_provider_pglogical import clock
from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.log.formats import Declaration
from airflow_provider_pglogical.log.log import Log


@dataclass(frozen=True)
class _Dated:
    declaration: Declaration
    at: datetime


def newest(log: Log, pipeline: Pipeline, declared_at: datetime) -> Pipeline:
    """`pipeline` itself, which is then recorded; or else it with the arguments of a newer one."""
    ours = Declaration(
        pipeline.selection,
        pipeline.plugin,
        tuple(pipeline.sinks),
        pipeline.retention.total_seconds(),
        pipeline.auto_resnapshot_max_bytes,
    )
    while True:
        path = max(log.list("declarations"), default=None)
        stored = _read(log, path) if path else None
        if stored and serialization.plain(stored.declaration) == serialization.plain(ours):
            return pipeline
        if stored and declared_at < stored.at and not clock.in_the_future(stored.at):
            return _updated(pipeline, stored.declaration)
        number = int(path.removesuffix(".json")[-12:]) + 1 if path else 0
        if log.create(f"declarations/{number:012}.json", _Dated(ours, declared_at)):
            return pipeline


def newest_first(log: Log) -> Iterator[Declaration]:
    """Earlier ones are kept while a table is `Segment.taken_out`."""
    for path in sorted(log.list("declarations"), reverse=True):
        if stored := _read(log, path):
            yield stored.declaration


def _read(log: Log, path: str) -> _Dated | None:
    """None also for one that an earlier release took, and this one refuses."""
    with contextlib.suppress(ConfigurationError):
        return log.read_replaceable(_Dated, path)
    return None


def _updated(pipeline: Pipeline, newer: Declaration) -> Pipeline:
    """A sink that only the older one has stays if it still fits: that run has a task for it."""
    own = {sink.name: sink for sink in pipeline.sinks}
    sinks = {sink.name: sink for sink in newer.sinks}
    updated = replace(
        pipeline,
        tables=newer.selection.tables,
        exclude_tables=newer.selection.excluded,
        type_map=newer.selection.type_map,
        round_decimals=newer.selection.round_decimals,
        generated_columns=newer.selection.generated_columns,
        hash_conn_id=newer.selection.hash_conn_id,
        plugin=newer.plugin,
        sinks=list(sinks.values()),
        retention=timedelta(seconds=newer.retention_seconds),
        auto_resnapshot_max_bytes=newer.auto_resnapshot_max_bytes,
    )
    with contextlib.suppress(ConfigurationError):
        return replace(updated, sinks=list((own | sinks).values()))
    return updated
