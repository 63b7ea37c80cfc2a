"""Infer a lake table's watermark after a rollback."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import pyarrow as pa

from airflow_provider_pglogical.kernel.edit import Lookup, StoredRows
from airflow_provider_pglogical.log.formats import UNKNOWN, Watermark
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.protocol.lsn import LSN, Position


def inferred(
    stored: Sequence[Watermark], rows: Callable[[], StoredRows], *, went_back: bool
) -> Watermark:
    """A changelog's rows tell where it ends. Any other table must be loaded, or reconciled.

    Unless it `went_back`, the table is at least as far as the watermarks that it has stored.
    """
    latest = max(stored, key=lambda each: each.commit)
    if latest.layout.is_merged or not mode_of(latest.layout).only_grows:
        return replace(latest, unbroken_since=UNKNOWN)
    change, gap = _last_change_and_gap(rows())
    position = Position(change[0], LSN(change[1] + 1)) if change else UNKNOWN
    gaps = [Position(gap[0], LSN(gap[1]))] if gap else []
    if not went_back:
        origin = max([latest.unbroken_since, *gaps])
        return replace(latest, position=max(position, latest.position), unbroken_since=origin)
    # Without a gap row it has its first origin still. One beyond its rows came with a lost gap row.
    first = min(each.unbroken_since for each in stored)
    origin = gaps[0] if gaps else first if not change or first <= position else UNKNOWN
    return replace(latest, position=position, unbroken_since=origin)


def _last_change_and_gap(rows: StoredRows) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The epoch and the LSN of each, or nothing."""
    lookup = Lookup(["_cdc_operation", "_cdc_epoch", "_cdc_commit_lsn"])
    last: dict[bool, tuple[int, ...]] = {False: (), True: ()}
    for batch in (batch for reader in rows.scan(lookup) for batch in reader()):
        groups = (
            pa.table(batch).group_by(lookup.columns[:2]).aggregate([("_cdc_commit_lsn", "max")])
        )
        for group in groups.to_pylist():
            is_gap = group["_cdc_operation"] == "gap"
            last[is_gap] = max(last[is_gap], (group["_cdc_epoch"], group["_cdc_commit_lsn_max"]))
    return last[False], last[True]
