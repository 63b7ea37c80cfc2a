"""Hash or remove the values of protected columns in a changelog's stored rows."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.log import hashing
from airflow_provider_pglogical.log.formats import UNKNOWN, ClearColumn
from airflow_provider_pglogical.plan import redaction
from airflow_provider_pglogical.plan.plan import Plan
from airflow_provider_pglogical.protocol.lsn import LSN, Position

_VALUES = ("_cdc_old", "_cdc_new", "_cdc_unchanged")
_DIGEST = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True)
class Redaction:
    """Carries out `Action.REDACT`. It can be pickled."""

    # By the name in the rows: each column that had it, and whether to "hash" or "exclude" that.
    rules: Mapping[str, Sequence[tuple[ClearColumn, str]]]
    typed: bool  # or else all values are text, and the maps are JSON
    hash_key: str | None = field(repr=False)

    @classmethod
    def of(cls, plan: Plan, options: Table, hash_key: str | None) -> Self:
        rules = defaultdict(list)
        for column in redaction.held_by(plan, options):
            if rule := redaction.protection(column, plan.table_log.definition, options):
                rules[column.name].append((column, rule))
        return cls(rules, plan.watermark.layout.typed, hash_key)

    def rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        rows = batch.select(["_cdc_operation", "_cdc_epoch", "_cdc_commit_lsn", *_VALUES])
        redacted = [
            row if row["_cdc_operation"] == "gap" else self._row(row)  # a reason is no column
            for row in rows.to_pylist()
        ]
        for name in _VALUES:
            values = pa.array([row[name] for row in redacted], batch[name].type)
            batch = batch.set_column(batch.schema.get_field_index(name), name, values)
        return batch

    def _row(self, row: dict[str, Any]) -> dict[str, Any]:
        lsn = row["_cdc_commit_lsn"]
        at = Position(int(row["_cdc_epoch"]), LSN(lsn) if self.typed else LSN.parse(lsn))
        rules = {
            name: (column, rule)
            for name, candidates in self.rules.items()
            for column, rule in candidates
            if rule == "exclude" or column.since <= at
            if column.until is None or at < column.until
        }
        excluded = {name for name, (_, rule) in rules.items() if rule == "exclude"}
        for side in (each for each in _VALUES if row[each] is not None):
            entries = row[side] if self.typed else json.loads(row[side])
            if side == "_cdc_unchanged":
                entries = [name for name in entries if name not in excluded]
            else:
                entries = {
                    name: self._hashed(text, rules[name][0]) if name in rules else text
                    for name, text in dict(entries).items()
                    if name not in excluded
                }
            row[side] = entries if self.typed else json.dumps(entries, ensure_ascii=False)
        return row

    def _hashed(self, text: str | None, column: ClearColumn) -> str | None:
        """Formats 1 and 2 did not record which rows have hashes already, so their form tells."""
        is_hashed = column.since == UNKNOWN and _DIGEST.fullmatch(text or "")
        return text if is_hashed else hashing.digest(text, self.hash_key)
