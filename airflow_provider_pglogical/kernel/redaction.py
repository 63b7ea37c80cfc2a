"""Carry out the steps of `planning.erasure` that no mode has."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.records import RecordSchema
from airflow_provider_pglogical.log import hashing
from airflow_provider_pglogical.log.formats import UNKNOWN, ClearColumn
from airflow_provider_pglogical.plan import erasure
from airflow_provider_pglogical.plan.plan import Plan
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.sinks.interface import Commit, SinkWriter, lost_race
from airflow_provider_pglogical.spark import executors
from airflow_provider_pglogical.spark.edit import Edit

logger = logging.getLogger(__name__)

_VALUES = {
    "_cdc_old": "map<string,string>",
    "_cdc_new": "map<string,string>",
    "_cdc_unchanged": "array<string>",
}
_DIGEST = re.compile("[0-9a-f]{64}")


def erase(writer: SinkWriter, commit: Commit) -> None:
    """Delete a table's earlier versions, and then record that they are gone."""
    assert commit.previous
    writer.erase(commit.previous)
    writer.write(commit.of(Edit(RecordSchema(commit.layout))))
    logger.warning(
        "%s has been written again, without the clear values of a column that is hashed or "
        "excluded now. Its earlier versions had them too, so time travel to before now is gone.",
        commit.layout.target,
    )


def redact(writer: SinkWriter, plan: Plan, commit: Commit, hash_key: str | None) -> None:
    """Write a changelog's rows again, with the protected values hashed or left out."""
    layout, definition = commit.layout, plan.table_log.definition
    rules: dict[str, list[tuple[ClearColumn, str]]] = {}
    for column in erasure.held_by(plan, commit.options):
        if rule := erasure.protection(column, definition, commit.options):
            rules.setdefault(column.name, []).append((column, rule))
    with writer.reading(layout.target) as (mark, rows):
        if mark != commit.previous:
            raise lost_race(layout.target)
        if not layout.typed:
            rows = rows.withColumns({n: F.from_json(n, kind) for n, kind in _VALUES.items()})
        rows = _redacted(rows, _Redaction(rules, hash_key))
        if not layout.typed:
            rows = rows.withColumns({name: F.to_json(name) for name in _VALUES})
        values = (F.col(each.name).alias(records.value(each.attnum)) for each in layout.fields)
        writer.write(commit.of(Edit(RecordSchema(layout), rows.select(*values), replace=True)))


def _redacted(rows: DataFrame, redaction: "_Redaction") -> DataFrame:
    def work(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            needed = batch.select(["_cdc_operation", "_cdc_epoch", "_cdc_commit_lsn", *_VALUES])
            changed = [redaction.of(row) for row in needed.to_pylist()]
            for name in _VALUES:
                values = pa.array([row[name] for row in changed], batch[name].type)
                batch = batch.set_column(batch.schema.get_field_index(name), name, values)
            yield batch

    types = ", ".join(f"{each.name} {each.dataType.simpleString()}" for each in rows.schema)
    return executors.mapped(rows, work, types)


@dataclass(frozen=True)
class _Redaction:
    """What becomes of a changelog's values."""

    rules: Mapping[str, Sequence[tuple[ClearColumn, str]]]  # by the name in the rows
    hash_key: str | None = field(repr=False)

    def of(self, row: dict[str, Any]) -> dict[str, Any]:
        if row["_cdc_operation"] == "gap":  # its one entry is a reason, and no column
            return row
        lsn = row["_cdc_commit_lsn"]
        at = Position(int(row["_cdc_epoch"]), LSN.parse(lsn) if isinstance(lsn, str) else LSN(lsn))
        rules = {
            name: (column, rule)
            for name, candidates in self.rules.items()
            for column, rule in candidates
            if rule == "exclude" or column.since <= at
            if column.until is None or at < column.until
        }
        excluded = {name for name, (_, rule) in rules.items() if rule == "exclude"}
        for side in ("_cdc_old", "_cdc_new"):
            row[side] = row[side] and [
                (name, self._hashed(text, rules[name][0]) if name in rules else text)
                for name, text in row[side]
                if name not in excluded
            ]
        unchanged = row["_cdc_unchanged"]
        return row | {"_cdc_unchanged": unchanged and [n for n in unchanged if n not in excluded]}

    def _hashed(self, text: str | None, column: ClearColumn) -> str | None:
        """Formats 1 and 2 did not record which rows have hashes already, so their form tells."""
        is_hashed = column.since == UNKNOWN and _DIGEST.fullmatch(text or "")
        return text if is_hashed else hashing.digest(text, self.hash_key)
