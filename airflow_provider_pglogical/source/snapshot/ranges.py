"""How large tables are, and how they are divided into ranges of blocks."""

import contextlib
import math
from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import psycopg

from airflow_provider_pglogical.log.snapshot_progress import LeafRanges, SnapshotPlan
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import Connection, major, set_lock_timeout

# A kill loses the ranges that are being read, so even a modest table has this many.
_RANGES_AT_LEAST, _SMALLEST_SHARE = 64, 32
_SIZES = """
    SELECT oid, pg_relation_size(oid) / current_setting('block_size')::int, pg_table_size(oid)
    FROM unnest(%s::oid[]) oid
"""


class Size(NamedTuple):
    """A leaf's blocks, and its bytes on disk with its large values."""

    blocks: int
    bytes: int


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
        rows = connection.execute(_SIZES, [list(leaves)])
        return {oid: Size(blocks or 0, size or 0) for oid, blocks, size in rows}
    each = (sizes(connection, [leaf]) for leaf in leaves if len(leaves) > 1)
    return {oid: size for found in each for oid, size in found.items()}


def divide(connection: Connection, leaves: Collection[int]) -> list[LeafRanges]:
    """Ranges that hold every row that has been committed by now.

    A leaf that is locked now is left whole, so that only its own reader waits for it.
    """
    found = sizes(connection, leaves)
    total, most = sum(size.bytes for size in found.values()), copy.RANGE_BYTES
    wanted = max(total // _RANGES_AT_LEAST, most // _SMALLEST_SHARE) if total > most else most
    divided = []
    for leaf in leaves:
        blocks, size = found.get(leaf, Size(0, 0))
        step = math.ceil(blocks / math.ceil((size or 1) / min(wanted, most)))
        # Before 14, a range of ctids scans the whole table.
        if major(connection) >= 14 and step < blocks:
            divided.append(LeafRanges(leaf, size, math.ceil(blocks / step), step))
        else:
            divided.append(LeafRanges(leaf, size))
    return divided


def of(plan: SnapshotPlan) -> list[BlockRange]:
    return [
        BlockRange(plan.definition.name, each.leaf, _condition(each.step, number), number)
        for each in plan.leaves
        for number in range(each.count)
    ]


def _condition(step: int | None, number: int) -> str:
    if step is None:
        return "true"
    return f"ctid >= '({number * step},0)' AND ctid < '({(number + 1) * step},0)'"
