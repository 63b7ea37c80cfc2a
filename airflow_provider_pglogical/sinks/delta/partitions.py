"""Which columns a Delta table can be partitioned by, given that it keeps their values as text."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.spark.sql import quoted

_READ_AS_NULL = ["", "__HIVE_DEFAULT_PARTITION__"]
_ESCAPED = r"""[\x00-\x1f\x7f"#%'*/:=?\\{\[\]^]"""  # three bytes each in a folder's name
_NAME_MAX = 255


def unfit(rows: DataFrame, layout: Layout, names: Sequence[str]) -> list[str]:
    """Those of these columns that would lose a value of these rows."""
    kinds = {field.name: field.type for field in layout.fields if field.name in names}
    lossy = {name for name, kind in kinds.items() if kind.startswith(("binary", "array"))}
    if texts := [name for name, kind in kinds.items() if kind == "string"]:
        (verdicts,) = rows.agg(*(F.bool_or(_is_lost(name)) for name in texts)).collect()
        lossy |= {name for name, verdict in zip(texts, verdicts, strict=True) if verdict}
    return [name for name in names if name in lossy]


def maybe_damaged(table: DataFrame, layout: Layout, names: Sequence[str]) -> bool:
    """Whether a writer that did not look at the values may have turned one into NULL."""
    texts = [f.name for f in layout.fields if f.name in names and f.type == "string"]
    return any(not table.where(F.col(quoted(name)).isNull()).isEmpty() for name in texts)


def _is_lost(name: str) -> Column:
    value = F.col(quoted(name))
    folder = F.regexp_replace(F.concat(F.lit(name), value), _ESCAPED, "%00")
    return value.isin(_READ_AS_NULL) | (F.octet_length(folder) + len("=") > _NAME_MAX)
