"""Find the retyped columns whose new type refuses a value that the table had before."""

from collections.abc import Iterable

import psycopg

from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.edit import UnfitError
from airflow_provider_pglogical.log.layout import Field
from airflow_provider_pglogical.sinks.postgres.rows import Rows
from airflow_provider_pglogical.sinks.postgres.staging import new_name
from airflow_provider_pglogical.sinks.postgres.target import Target


def require_fit(target: Target, edits: Rows, fields: Iterable[Field], batch_id: str) -> None:
    """Each column is tried by itself, since the server's error would not say which it was."""
    connection, unfit = target.connection, []
    for field in fields:
        column, trial = target.columns[field.name], new_name(batch_id)
        values = column.cast(edits.column(records.value(field.attnum)), field)
        try:
            with connection.transaction(force_rollback=True):
                connection.execute(f"CREATE UNLOGGED TABLE {trial} (value {column.type})")
                connection.execute(f"INSERT INTO {trial} SELECT {values} FROM {edits.source}")
        except (psycopg.DataError, psycopg.IntegrityError):
            unfit.append(field.attnum)
    if unfit:
        raise UnfitError(frozenset(unfit))
