"""How two sets of a table's rows differ. Both have the sink's column names."""

from dataclasses import replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from airflow_provider_pglogical.kernel.lake_types import arrow_type
from airflow_provider_pglogical.kernel.nearest import limits
from airflow_provider_pglogical.log.layout import RESCUED, Field, Layout
from airflow_provider_pglogical.plan.job_specs import Comparison, Keys
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.sinks.lake import frames
from airflow_provider_pglogical.spark.shuffle_fold import exact_json
from airflow_provider_pglogical.spark.sql import quoted

_EXAMPLES = 20
_KEY = "_cdc_key"
_KIND = """CASE WHEN sink_rows < source_rows THEN 'missing'
                WHEN sink_rows > source_rows THEN 'extra'
                WHEN sink_digest <> source_digest THEN 'differing' END"""


def compare(source: DataFrame, sink: DataFrame, layout: Layout, position: Position) -> Comparison:
    kinds = _kinds(source, sink, layout)
    totals = kinds.groupBy("kind").agg(
        F.count("*").alias("keys"),
        F.sum("source_rows").alias("rows"),
        F.sum("sink_rows").alias("sink_rows"),
        F.sum("sink_rescued").alias("rescued"),
    )
    counts = {row.kind: row for row in totals.collect()}

    def of_kind(kind: str) -> DataFrame:
        return kinds.where(F.col("kind") == kind).select(_KEY)

    def keys(kind: str) -> Keys:
        if kind not in counts:
            return Keys()
        examples = of_kind(kind).orderBy(_KEY).limit(_EXAMPLES).collect()
        return Keys(counts[kind].keys, tuple(row[_KEY] for row in examples))

    total = sum(row.rows for row in counts.values())
    found = Comparison(position, total, keys("missing"), keys("extra"), keys("differing"))
    if any(row.rescued for row in counts.values()):
        found = _with_inexact_values(found, sink, layout)
    if found.differing.count:
        source, sink = (
            rows.withColumn(_KEY, _key(layout)).join(of_kind("differing"), _KEY, "left_semi")
            for rows in (source, sink)
        )
        return replace(found, columns=_differing_columns(source, sink, layout, F.col(_KEY)))
    # Without a key, an altered row counts as one that is missing and one that is extra.
    if not (layout.key or found.equal) and total == sum(row.sink_rows for row in counts.values()):
        return replace(found, columns=_differing_columns(source, sink, layout, F.lit(0)))
    return found


def _with_inexact_values(found: Comparison, rows: DataFrame, layout: Layout) -> Comparison:
    """Rows are equal by their rescued texts, but a query sees the values that stand for those."""

    def counts(field: Field) -> Column:
        value = F.col(quoted(field.name))
        rescued = F.try_element_at(RESCUED, F.lit(field.name)).isNotNull()
        beyond = F.lit(False)
        if field.type.startswith(("decimal", "int", "bigint")):
            least, greatest = (
                F.lit(f"{n:f}").cast(field.type) for n in limits(arrow_type(field.type))
            )
            beyond = value.isNull() | value.isin(least, greatest)
        return F.array(F.count_if(rescued), F.count_if(rescued & beyond))

    (totals,) = rows.where(F.col(RESCUED).isNotNull()).agg(*map(counts, layout.fields)).collect()
    named = dict(zip((field.name for field in layout.fields), totals, strict=True))
    return replace(
        found,
        rescued={name: count for name, (count, _) in named.items() if count},
        out_of_range={name: count for name, (_, count) in named.items() if count},
    )


def are_equal(source: DataFrame, other: DataFrame, layout: Layout) -> bool:
    return _kinds(source, other, layout).where(F.col("kind").isNotNull()).isEmpty()


def _kinds(source: DataFrame, sink: DataFrame, layout: Layout) -> DataFrame:
    """A row per key. Its `kind` says how the two differ in it, and is NULL if they do not."""
    both = _digests(source, layout, "source").join(_digests(sink, layout, "sink"), _KEY, "full")
    return both.fillna(0).withColumn("kind", F.expr(_KIND))


def _digests(rows: DataFrame, layout: Layout, side: str) -> DataFrame:
    """Per key, how many rows have it and what they hold."""
    digest = F.max(F.expr(frames.whole_row(layout))).alias(f"{side}_digest")
    rescued = (F.count(RESCUED) if layout.typed else F.lit(0)).alias(f"{side}_rescued")
    by_key = rows.groupBy(_key(layout).alias(_KEY))
    return by_key.agg(F.count("*").alias(f"{side}_rows"), digest, rescued)


def _key(layout: Layout) -> Column:
    """A row's key as JSON. Without a key, the row is its own."""
    names = [field.name for field in layout.key_fields] or frames.column_names(layout)
    return F.expr(exact_json({name: quoted(name) for name in names}))


def _differing_columns(
    source: DataFrame, sink: DataFrame, layout: Layout, key: Column
) -> tuple[str, ...]:
    """By a checksum of each column, in which each value is tied to its key."""
    names = frames.column_names(layout)
    hashes = F.array(*(F.xxhash64(key, F.expr(exact_json({"v": quoted(n)}))) for n in names))

    def checksums(rows: DataFrame) -> dict[int, object]:
        by_column = rows.select(F.posexplode(hashes)).groupBy("pos")
        return {
            row[0]: row[1]
            for row in by_column.agg(F.sum(F.col("col").cast("decimal(20)"))).collect()
        }

    ours, theirs = checksums(source), checksums(sink)
    return tuple(name for place, name in enumerate(names) if ours.get(place) != theirs.get(place))
