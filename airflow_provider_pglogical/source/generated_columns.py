"""What there is to say of generated columns that are not copied."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from airflow_provider_pglogical.config.selection import Selection
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.postgres.connection import Connection, major
from airflow_provider_pglogical.source.problems import FEW

SINCE = 18
_GENERATED = """
    SELECT attrelid, attgenerated, array_agg(attname::text ORDER BY attnum) FROM pg_attribute
    WHERE attrelid = ANY(%s::oid[]) AND attgenerated <> '' AND NOT attisdropped
    GROUP BY 1, 2 ORDER BY 1, 2
"""


def too_old(version: int) -> str:
    return (
        f"generated_columns needs PostgreSQL {SINCE}, and this is {version}. Turn it off, or "
        "upgrade the server."
    )


def problems(connection: Connection, selection: Selection) -> list[str]:
    unmet = selection.generated_columns and major(connection) < SINCE
    return [too_old(major(connection))] if unmet else []


def left_out(
    connection: Connection, selection: Selection, tables: Sequence[Definition]
) -> Iterator[str]:
    """Warnings of those that the user has not excluded."""
    by_oid = {table.oid: table for table in tables}
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for oid, kind, names in connection.execute(_GENERATED, [list(by_oid)]).fetchall():
        table = by_oid[oid]
        accounted = {*table.excluded, *(column.name for column in table.mirrored)}
        if not (missing := [name for name in names if name not in accounted]):
            continue
        if kind != "s":
            why = "PostgreSQL never sends virtual ones."
        elif major(connection) < SINCE:
            why = f"From PostgreSQL {SINCE}, Pipeline(generated_columns=True) copies them."
        elif selection.generated_columns:
            why = "Its publication does not send them."
        else:
            why = "Pipeline(generated_columns=True) copies them."
        alike[why][table.name] = ", ".join(map(repr, missing))
    for why, columns in alike.items():
        if len(columns) > FEW:
            listed = "; ".join(f"{names} of {table}" for table, names in columns.items())
            columns = {f"{len(columns):,} tables": listed}
        for subject, names in columns.items():
            yield f"{subject}: These generated columns are left out: {names}. {why}"
