"""Keep Java from writing bounds of floating-point columns.

It leaves NaN out of them, and DuckDB then skips the file that has one.
"""

from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.sinks.iceberg.column_metrics import (
    COLUMN_METRICS,
    metrics_of_others,
)
from airflow_provider_pglogical.sinks.iceberg.sql.table import IcebergTable, State
from airflow_provider_pglogical.sinks.iceberg.sql.text import literal


def properties(layout: Layout) -> dict[str, str]:
    return {
        f"{COLUMN_METRICS}{field.name}": "counts"
        for field in layout.fields
        if field.type in ("float", "double")
    }


def turn_off(table: IcebergTable, state: State, layout: Layout) -> None:
    """For a table that has the layout's columns. A column's own setting stays."""
    if lacking := {k: v for k, v in properties(layout).items() if k not in state.properties}:
        table.set_properties(lacking)


def forget_other_columns(table: IcebergTable, state: State, layout: Layout) -> None:
    """Before the table loses its other columns."""
    if stale := metrics_of_others(state.properties, records.column_types(layout)):
        table.alter(f"UNSET TBLPROPERTIES ({', '.join(map(literal, stale))})")
