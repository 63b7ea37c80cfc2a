"""Change an Iceberg table's columns. Every step can be taken twice."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.edit import DivergedError
from airflow_provider_pglogical.log.layout import Layout, wider
from airflow_provider_pglogical.sinks.iceberg.sql.table import IcebergTable
from airflow_provider_pglogical.sinks.iceberg.sql.text import literal, quoted
from airflow_provider_pglogical.sinks.interface import Commit

_PROMOTIONS = (("int", "bigint"), ("float", "double"))


def column_types(table: IcebergTable) -> dict[str, str]:
    return {field.name: field.dataType.simpleString() for field in table.read().schema}


def evolve(table: IcebergTable, old: Layout, new: Layout) -> None:
    actual = column_types(table)
    before = {field.attnum: field.name for field in old.fields}
    previous = None
    for field in new.fields:
        was, name = before.pop(field.attnum, None), quoted(field.name)
        if field.name not in actual and was in actual:
            table.alter(f"RENAME COLUMN {quoted(was)} TO {name}")
            actual[field.name] = actual.pop(was)
        if field.name not in actual and was is None:
            place = f"AFTER {previous}" if previous else "FIRST"
            table.alter(f"ADD COLUMN {name} {field.type} {place}")
        elif wider(actual.get(field.name, ""), field.type):
            table.alter(f"ALTER COLUMN {name} TYPE {field.type}")
        elif actual.get(field.name) != field.type:
            raise DivergedError(f"{table.name} lacks column {name} of type {field.type}.")
        previous = name
    for dropped in before.values():
        if dropped in actual:
            table.alter(f"DROP COLUMN {quoted(dropped)}")


def make_room(table: IcebergTable, old: Layout | None, layout: Layout) -> None:
    """Let a table take rows of this layout in place of its own, which keep every value."""
    actual, wanted = column_types(table), records.column_types(layout)
    retyped = {name: kind for name, kind in wanted.items() if actual.get(name, kind) != kind}
    for name, kind in retyped.items():
        if not (wider(actual[name], kind) or (actual[name], kind) in _PROMOTIONS):
            raise PglogicalError(
                f"Column {name!r} of {table.target} must change from {actual[name]} to {kind}. The "
                "SQL writer could only do that by replacing the table, which in this catalog may "
                "undo another job's commit. Use the Arrow writer for one run, or drop the table to "
                "have it loaded again. That loses any past versions and deleted or archived rows, "
                "so copy those first."
            )
    before = {field.attnum: field.name for field in old.fields} if old else {}
    for field in layout.fields:
        was = before.get(field.attnum, "")
        if field.name not in actual and was not in wanted and actual.get(was) == field.type:
            table.alter(f"RENAME COLUMN {quoted(was)} TO {quoted(field.name)}")
            actual[field.name] = actual.pop(was)
    place = "FIRST"
    for name, kind in wanted.items():
        if name in retyped:
            table.alter(f"ALTER COLUMN {quoted(name)} TYPE {kind}")
        elif name not in actual:
            table.alter(f"ADD COLUMN {quoted(name)} {kind} {place}")
        place = f"AFTER {quoted(name)}"


def in_old_names(rows: DataFrame, old: Layout, new: Layout) -> DataFrame:
    """A table's rows, as they were before a killed commit took some steps towards its layout."""
    present, names = set(rows.columns), {field.attnum: field.name for field in new.fields}
    for field in (each for each in old.fields if each.name not in present):
        if field.attnum not in names:
            rows = rows.withColumn(field.name, F.lit(None).cast(field.type))
        elif names[field.attnum] in present:
            rows = rows.withColumn(field.name, F.col(quoted(names[field.attnum])))
    newer = records.column_types(new).keys() - records.column_types(old).keys()
    return rows.select(*(quoted(name) for name in rows.columns if name not in newer))


def set_comments(table: IcebergTable, commit: Commit) -> None:
    """After the commit. Replacing a table's rows may have removed its comments."""
    comments = commit.layout.changed_comments(commit.previous.layout if commit.previous else None)
    for name, text in (comments | (commit.layout.comments if commit.replace else {})).items():
        if name:
            table.alter(f"ALTER COLUMN {quoted(name)} COMMENT {literal(text or '')}")
        else:
            table.set_properties({"comment": text or ""})


def drop_others(table: IcebergTable, layout: Layout) -> None:
    """Once its rows have been replaced, the table's other columns are empty."""
    for name in column_types(table).keys() - records.column_types(layout).keys():
        table.alter(f"DROP COLUMN {quoted(name)}")
