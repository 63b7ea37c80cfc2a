"""Every problem at once. Nothing is changed."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.names import spell
from airflow_provider_pglogical.pipeline import IcebergSink, PostgresSink, Sink, local_path
from airflow_provider_pglogical.source.connection import scalar
from airflow_provider_pglogical.steps import slot
from airflow_provider_pglogical.steps.runtime import Runtime

_MAY_CREATE = """
    SELECT coalesce(has_schema_privilege(to_regnamespace('_cdc'), 'CREATE'),
                    has_database_privilege(current_database(), 'CREATE'))
"""


def check(runtime: Runtime) -> list[str]:
    pipeline, problems = runtime.pipeline, list[str]()
    parts: list[Callable[[], Iterable[str] | None]] = [
        partial(slot.source_problems, runtime),
        partial(_folder_problems, "log_uri", pipeline.log_uri),
        *(partial(_sink_problems, runtime, sink) for sink in pipeline.sinks),
        runtime.check_spark,
    ]
    for part in parts:
        try:
            problems.extend(part() or ())
        except PglogicalError as error:
            problems.append(str(error))
    return problems


def _sink_problems(runtime: Runtime, sink: Sink) -> Iterator[str]:
    if isinstance(sink, PostgresSink):
        with runtime.database(sink.conn_id).connect() as connection:
            role, database = spell(connection.info.user), spell(connection.info.dbname)
            if not scalar(connection, _MAY_CREATE):
                yield (
                    f"Sink {sink.name} needs a schema _cdc, which role {role} may not create or "
                    f"write. Have a DBA run: GRANT CREATE ON DATABASE {database} TO {role};"
                )
        return
    if sink.warehouse and not runtime.launcher.remote:
        yield from _folder_problems(f"The warehouse of sink {sink.name}", sink.warehouse)
    if isinstance(sink, IcebergSink) and sink.conn_id:
        runtime.connections.properties(sink.conn_id)


def _folder_problems(what: str, uri: str) -> Iterator[str]:
    if path := local_path(uri):
        nearest = next(filter(os.path.exists, [Path(path), *Path(path).parents]))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            yield (
                f"{what} is {path}, but {nearest} is not a folder that this user may write. "
                "Create it for Airflow's user, or choose another."
            )
