"""The table properties that say which metrics are kept of one column."""

from collections.abc import Collection, Mapping

COLUMN_METRICS = "write.metadata.metrics.column."


def metrics_of_others(properties: Mapping[str, str], columns: Collection[str]) -> list[str]:
    """Those of other columns than these. While a table has one, Java sets no property in it."""
    names = (k.removeprefix(COLUMN_METRICS) for k in properties if k.startswith(COLUMN_METRICS))
    others = (name for name in names if {name, name.partition(".")[0]}.isdisjoint(columns))
    return [COLUMN_METRICS + name for name in others]
