"""An Iceberg table's partitioning, and what its earlier ones leave behind."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from pyspark.sql import Column
from pyspark.sql import functions as F

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks.lake import lake_name
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.sinks.iceberg.sql.table import ALL_EARLIER, IcebergTable
from airflow_provider_pglogical.sinks.iceberg.sql.text import quoted

T = TypeVar("T")

_TRANSFORMS = getattr(F, "partitioning", F)  # Spark 3.5 has them beside the other functions
_OLD_SPEC_IN_THE_WAY = re.compile(
    r"multiple fields for name (_partition|[\w.]*partition)\.|Cannot find field \d{4}:"
    r"|Cannot find source column for partition field|Conflicting partition fields"
)
_ALREADY_DONE = re.compile("Cannot find partition field to remove|Cannot add duplicate partition")


def transforms(layout: Layout) -> list[Column]:
    fields = []
    for transform, number, name in _partitioning(layout):
        column = _reference(name)
        if transform is None:
            fields.append(column)
        elif number is None:
            fields.append(getattr(_TRANSFORMS, f"{transform}s")(column))
        else:
            fields.append(_TRANSFORMS.bucket(number, column))
    return fields


def _partitioning(layout: Layout) -> Iterator[tuple[str | None, int | None, str]]:
    """With the names that its columns have in the lake."""
    own = cdc_columns.MEMBER.values() if layout.is_merged else ()
    for transform, number, name in Table("t", partition_by=layout.partition_by).partitioning():
        yield transform, number, name if name in own else lake_name(name)


def _reference(name: str) -> Column:
    """Spark parses a partition column's name twice, and quotes it in between only for a dot."""
    return F.col(quoted(name.replace("`", "``") if "." in name else quoted(name)))


def evolve(table: IcebergTable, old: Layout | None, new: Layout) -> None:
    """Change how new files are partitioned. Every step can be taken twice."""
    names, present = {field.attnum: field.name for field in new.fields}, table.read().columns
    gone = (field for field in (old.fields if old else ()) if field.name not in present)
    renamed = {field.name: names.get(field.attnum, field.name) for field in gone}
    before, after = _fields(old, renamed) if old else [], _fields(new, {})
    steps = [f"DROP PARTITION FIELD {field}" for field in before if field not in after]
    for step in steps + [f"ADD PARTITION FIELD {field}" for field in after if field not in before]:
        try:
            table.alter(step)
        except Exception as error:
            if not _ALREADY_DONE.search(str(error)):
                raise


def _fields(layout: Layout, renamed: Mapping[str, str]) -> list[str]:
    fields = []
    for transform, number, name in _partitioning(layout):
        column = quoted(renamed.get(name, name))
        if transform is None:
            fields.append(column)
        else:
            fields.append(f"bucket({number}, {column})" if number else f"{transform}s({column})")
    return fields


def despite_old_specs(table: IcebergTable, work: Callable[[], T]) -> T:
    """Iceberg fails on an earlier spec whose column is gone, or whose field's name is in use.

    A spec goes only with the last snapshot that has it, and those are not ours to give up.
    """
    for is_cleaned in (False, True):
        try:
            return work()
        except Exception as error:
            if not _OLD_SPEC_IN_THE_WAY.search(str(error)):
                raise
        if not is_cleaned:
            no_snapshot = "older_than => TIMESTAMP '1971-01-01'"
            table.call("expire_snapshots", no_snapshot, "clean_expired_metadata => true")
    raise PglogicalError(
        f"The SQL writer cannot write {table.target} while it has snapshots with an earlier "
        "partitioning, whose column is gone or has another number of buckets now. Use the Arrow "
        "writer, which can. Or give up its time travel: drop its tags and branches, and run "
        f"{table.call_statement('expire_snapshots', ALL_EARLIER)}"
    )
