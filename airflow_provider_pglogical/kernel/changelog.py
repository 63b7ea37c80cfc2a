"""One row per change. Values are text under the names they had, so no DDL can get in the way."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.kernel import lake_types, money, nested, records
from airflow_provider_pglogical.kernel.records import RecordSchema
from airflow_provider_pglogical.kernel.statistics import ChangeStatistics
from airflow_provider_pglogical.log import data_files, hashing, masks
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.log.formats import Break
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.log import DamagedError
from airflow_provider_pglogical.log.segment_writer import described
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.log.table_log import LoggedChunk, Span, TableLog
from airflow_provider_pglogical.protocol import arrays, columnar, oids
from airflow_provider_pglogical.protocol import messages as m
from airflow_provider_pglogical.protocol.binary import PRINTERS
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.spark import executors
from airflow_provider_pglogical.spark.edit import Edit

logger = logging.getLogger(__name__)

_CONTEXT = ["commit_lsn", "position", "commit_time", "xid", "origin"]
_SCHEMA = """operation string, commit_lsn bigint, position bigint, commit_time bigint, xid bigint,
    origin string, old map<string,string>, new map<string,string>, unchanged array<string>"""


def edit(
    spark: SparkSession,
    table_log: TableLog,
    span: Span,
    layout: Layout,
    options: Table,
    gap: Break | None,
    hash_key: str | None,
) -> Edit:
    """`gap` is something that changed the table without a message."""
    store, latest = table_log.log.store, table_log.definition
    reader = _Reader(store, span.start.lsn, span.end.lsn, options, latest, hash_key)
    counts, readable, gaps = np.zeros(3, np.int64), [], [gap] if gap else []
    outcomes = executors.each(spark, span.chunks, reader.count, tasks=8)
    for logged, outcome in zip(span.chunks, outcomes, strict=True):
        if isinstance(outcome, str):
            gaps.append(_passed_over(table_log, span, logged, outcome))
        else:
            counts += outcome
            readable.append(logged)
    rows = executors.produce(spark, readable, reader.rows, _SCHEMA, tasks=8)
    marks: list[tuple[object, ...]] = [
        (
            span.end.epoch,
            "truncate",
            int(t.commit_lsn),
            t.index,
            t.commit_time,
            t.xid,
            t.origin,
            None,
            None,
            None,
        )
        for t in span.truncations
    ]
    for each in gaps:
        epoch, lsn = each.earliest
        marks.append(
            (epoch, "gap", int(lsn), -1, None, None, None, None, {"reason": each.reason}, None)
        )
    rows = rows.select(F.lit(span.end.epoch).alias("epoch"), "*")
    if marks:
        rows = rows.union(spark.createDataFrame(marks, f"epoch int, {_SCHEMA}"))
    inserts, updates, deletes = counts.tolist()
    return Edit(
        RecordSchema(layout),
        _finished(rows, layout),
        statistics=ChangeStatistics(inserts, updates, deletes),
    )


def _passed_over(table_log: TableLog, span: Span, logged: LoggedChunk, damage: str) -> Break:
    """A damaged chunk holds a changelog up until someone has gone on from a newer base."""
    base, chunk = table_log.newest_base, logged.chunk
    if not (table_log.departed or (base and base.snapshot_position > span.end.at(chunk.last_lsn))):
        raise DamagedError(damage)
    reason = f"its changes from {chunk.first_lsn} to {chunk.last_lsn} were in a damaged file"
    logger.warning("%s gets a gap row: %s", table_log.name, reason)
    at = max(span.start, span.end.at(chunk.first_lsn))
    return Break(reason, at, at)


def _finished(rows: DataFrame, layout: Layout) -> DataFrame:
    time = F.timestamp_micros(F.col("commit_time") + m.UNIX_OFFSET)
    rows = rows.withColumn("commit_time", time)
    if not layout.typed:
        lsn = F.col("commit_lsn")
        rows = rows.withColumns(
            {name: F.to_json(name) for name in ("old", "new", "unchanged")}
            | {
                "commit_lsn": F.format_string("%X/%X", F.shiftright(lsn, 32), lsn % (1 << 32)),
                "commit_time": F.concat(F.col("commit_time").cast("string"), F.lit("+00")),
            }
        )
        rows = rows.select(*(F.col(name).cast("string") for name in rows.columns))
    return rows.select(
        *(F.col(f.name.removeprefix("_cdc_")).alias(records.value(f.attnum)) for f in layout.fields)
    )


@dataclass(frozen=True)
class _Reader:
    store: Store
    start: LSN
    end: LSN
    options: Table
    latest: Definition
    hash_key: str | None = field(repr=False)

    def count(self, logged: LoggedChunk) -> list[int] | str:
        """Its inserts, updates and deletes; or how its file is damaged."""
        try:
            kinds = arrays.first_bytes(self._changes(logged)["message"])
        except DamagedError as error:
            return str(error)
        return [int((kinds == kind).sum()) for kind in m.OPERATIONS]

    def rows(self, logged: LoggedChunk) -> Iterator[pa.RecordBatch]:
        changes = self._changes(logged)
        if not len(changes) or not (sent := described(changes, logged.dialect)):
            return
        attributes, lsns = sent.relation.attributes, changes["commit_lsn"].to_numpy()
        rows = columnar.decode(changes["message"], len(attributes), logged.dialect, lsns)
        columns = {
            index: column
            for index, attribute in enumerate(attributes)
            if (column := self._column(logged, index, attribute))
        }
        names = pa.array([attributes[index].name for index in columns], pa.string())

        def texts(tuples: list[columnar.Cells]) -> list[pa.Array]:
            def text(index: int, column: Column) -> pa.Array:
                cells, encoding = tuples[index], logged.dialect.encoding
                hashed = self._is_among(self.options.hash_columns, logged, index, attributes[index])
                raw = masks.text_of(rows, cells, column, encoding, self.hash_key, hashed=hashed)
                return lake_types.readable(money.printed(raw, column.currency))

            return [text(index, column) for index, column in columns.items()]

        def usable(tuples: list[columnar.Cells]) -> arrays.Mask:
            key_id = hashing.key_id(self.hash_key)
            return ~np.stack([masks.unusable(rows, tuples[i], key_id) for i in columns], 1)

        # A row whose key did not change has no old tuple, and its new one has that key.
        before = [
            old.or_else(rows.has_old, new) for old, new in zip(rows.old, rows.new, strict=True)
        ]
        full = sent.relation.identity == "f"
        in_old = np.stack(
            [before[i].sent | (full & (before[i].kinds == m.NULL)) for i in columns], 1
        )
        in_old &= rows.has_old[:, None] | [attributes[i].is_key for i in columns]
        in_old &= (rows.operations != m.INSERT)[:, None] & usable(before)
        kinds = np.stack([rows.new[index].kinds for index in columns], 1)
        unchanged = kinds == m.UNCHANGED
        in_new = (kinds != 0) & ~unchanged & usable(rows.new)
        operations = pa.array(list(m.OPERATIONS.values())).take(
            (rows.operations == m.UPDATE) + 2 * (rows.operations == m.DELETE)
        )
        yield pa.record_batch(
            {
                "operation": operations,
                **{name: changes[name] for name in _CONTEXT},
                "old": nested.maps(names, texts(before), in_old, rows.operations == m.INSERT),
                "new": nested.maps(names, texts(rows.new), in_new, rows.operations == m.DELETE),
                "unchanged": nested.lists(names, unchanged),
            }
        )

    def _changes(self, logged: LoggedChunk) -> pa.RecordBatch:
        batch = data_files.read(self.store, logged.chunk.extent)
        first, stop = batch["commit_lsn"].to_numpy().searchsorted([self.start, self.end])
        return batch[first:stop]

    def _definitions(self, logged: LoggedChunk) -> list[Definition]:
        """A chunk's table as it was captured, and as it is, unless another has taken its name."""
        then = logged.definition
        return [then, self.latest] if then.relation == self.latest.relation else [then]

    def _is_among(
        self, names: Sequence[str], logged: LoggedChunk, index: int, attribute: m.Attribute
    ) -> bool:
        """Whether a column was sent under one of these names, or has had one since."""
        attnums = logged.chunk.attnums
        same_table = self._definitions(logged)
        later = (each.by_attnum.get(attnums[index]) for each in same_table) if attnums else ()
        return any(column and column.name in names for column in (attribute, *later))

    def _column(self, logged: LoggedChunk, index: int, attribute: m.Attribute) -> Column | None:
        """Only binary values need the type. Those of a type that is not known stay bytes."""
        by_name = {column.name: column for column in logged.definition.columns}
        attnums = logged.chunk.attnums
        known = (
            logged.definition.by_attnum.get(attnums[index])
            if attnums
            else by_name.get(attribute.name)
        )
        same_table = self._definitions(logged)
        hidden = {attnum for each in same_table for attnum in each.excluded.values()}
        if (
            self._is_among(self.options.exclude_columns, logged, index, attribute)
            or (known and not known.mirrored)
            or (attnums and attnums[index] in hidden)
        ):
            return None
        listed = {*self.options.hash_columns, *self.options.exclude_columns}
        if not (attnums or known) and (hidden or listed & by_name.keys()):
            return None  # it may be one of those columns, under another name
        if known and attribute.type_oid in (None, known.type_oid):
            return known
        oid = attribute.type_oid if attribute.type_oid in PRINTERS else oids.BYTEA
        return Column(0, attribute.name, oid, "", oid, -1)
