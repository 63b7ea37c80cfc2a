"""How a snapshot divides its tables into ranges of blocks."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta

import psycopg

from airflow_provider_pglogical.log.snapshot_progress import LeafRanges, SnapshotPlan
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import Connection, set_lock_timeout
from airflow_provider_pglogical.postgres.copy import Size

# A kill loses the ranges that are being read, so even a modest table has this many.
_RANGES_AT_LEAST, _SMALLEST_SHARE = 64, 32


@dataclass(frozen=True)
class BlockRange:
    """A part of one leaf, which one connection copies."""

    table: str
    leaf: int
    blocks: str
    number: int = 0


def sizes(connection: Connection, leaves: Collection[int]) -> dict[int, Size]:
    """Of those leaves that are not locked now: in one query for all, or in one for each."""
    set_lock_timeout(connection, timedelta(seconds=2))
    with contextlib.suppress(psycopg.errors.LockNotAvailable):
        return copy.sizes(connection, leaves)
    each = (sizes(connection, [leaf]) for leaf in leaves if len(leaves) > 1)
    return {oid: size for found in each for oid, size in found.items()}


def divide(connection: Connection, leaves: Collection[int]) -> list[LeafRanges]:
    """Ranges that hold every row that has been committed by now.

    A leaf that is locked now is left whole, so that only its own reader waits for it.
    """
    found = sizes(connection, leaves)
    total, most = sum(size.bytes for size in found.values()), copy.RANGE_BYTES
    wanted = max(total // _RANGES_AT_LEAST, most // _SMALLEST_SHARE) if total > most else most
    whole = {leaf: found.get(leaf, Size()) for leaf in leaves}
    return [
        LeafRanges(leaf, size.bytes, *size.divided(connection, min(wanted, most)))
        for leaf, size in whole.items()
    ]


def of(plan: SnapshotPlan) -> list[BlockRange]:
    return [
        BlockRange(plan.definition.name, each.leaf, copy.block_range(each.step, number), number)
        for each in plan.leaves
        for number in range(each.count)
    ]
