"""Keep floating-point columns out of a Delta table's statistics.

Spark makes NaN a file's maximum, and readers that compare with it skip that file's rows.
"""

from collections.abc import Collection, Iterator, Mapping

from pyspark.sql import Row

from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.sinks.lake import frames
from airflow_provider_pglogical.spark.sql import literal, quoted

_COLUMNS, _COUNT = "delta.dataSkippingStatsColumns", "delta.dataSkippingNumIndexedCols"
_BOUNDED = ("int", "bigint", "decimal", "date", "timestamp", "string")
_MOST = 32  # as Delta's default


def floats(layout: Layout) -> list[str]:
    return [field.name for field in layout.fields if field.type in ("float", "double")]


def properties(layout: Layout, unusable: Collection[str] = ()) -> dict[str, str]:
    """Delta refuses a list with a partition column, or one of a type that has no bounds."""
    if not floats(layout):
        return {}
    usable = (f.name for f in layout.fields if f.type.startswith(_BOUNDED))
    names = [name for name in usable if name not in {*unusable, *layout.partition_columns}]
    # The list overrides the count. That count is for an empty list, and marks the list as ours.
    return {_COUNT: "0"} | ({_COLUMNS: ",".join(map(quoted, names[:_MOST]))} if names else {})


def are_chosen_by_user(properties: Mapping[str, str]) -> bool:
    return _COLUMNS in properties or _COUNT in properties


def clauses(
    layout: Layout, declared: Mapping[str, str], detail: Row, types: Mapping[str, str]
) -> Iterator[str]:
    """For ALTER TABLE. The list must suit both the table's present columns, and the layout's.

    `declared` are the user's properties, and `detail` is the row of DESCRIBE DETAIL.
    """
    stored = {key: value for key, value in detail.properties.items() if key not in declared}
    if are_chosen_by_user(stored) and stored.get(_COUNT) != "0" and _COUNT not in declared:
        return
    unbounded = (f.name for f in layout.fields if not types.get(f.name, "").startswith(_BOUNDED))
    unusable = {*unbounded, *detail.partitionColumns}
    wanted = {} if are_chosen_by_user(declared) else properties(layout, unusable)
    if not wanted.items() <= stored.items():
        yield frames.set_properties(wanted)
    if stale := stored.keys() & {_COLUMNS, _COUNT} - wanted.keys():
        yield f"UNSET TBLPROPERTIES ({', '.join(map(literal, stale))})"
