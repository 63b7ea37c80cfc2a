"""The few cases in which capture must look at values to know that a table can be followed."""

from collections.abc import Sequence

import pyarrow as pa

from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.protocol import columnar
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.messages import INSERT, NULL, UNCHANGED, Relation
from airflow_provider_pglogical.source import evolution


def fault(
    changes: pa.RecordBatch,
    relation: Relation,
    oid: int,
    versions: Sequence[Definition],
    dialect: Dialect,
) -> str | None:
    """Why these rows cannot be trusted, if they cannot."""
    incomplete = evolution.doubtful_types(versions) if len(versions) > 1 else []
    keys = evolution.doubtful_keys(versions)
    if not (incomplete or keys or versions[-1].filtered):
        return None
    width, lsns = len(relation.attributes), changes["commit_lsn"].to_numpy()
    rows = columnar.decode(changes["message"], width, dialect, lsns)
    # An update that enters a row filter arrives as an insert, still without unchanged values.
    if any(((cells.kinds == UNCHANGED) & (rows.operations == INSERT)).any() for cells in rows.new):
        return "a row entered its row filter without its large values"
    attnums = evolution.locate(relation, oid, versions) or ()
    cells, old = (dict(zip(attnums, each, strict=False)) for each in (rows.new, rows.old))
    for column in (column for column in keys if column.attnum in cells):
        if any((each[column.attnum].kinds == NULL).any() for each in (cells, old)):
            return f"its key column {column.name!r} held NULL for a time"
    for column in (column for column in incomplete if column.attnum in cells):
        sent = set(rows.values(cells[column.attnum]).drop_null().unique().to_pylist())
        known = {
            label.encode(codec) for label in column.labels for codec in ("utf-8", dialect.encoding)
        }
        if sent - known:
            return f"the type of column {column.name!r} may have been altered twice"
    return None
