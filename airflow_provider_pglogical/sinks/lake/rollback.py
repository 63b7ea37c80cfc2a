"""The watermark of a lake table whose rows may not be those that its stamps speak of."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from airflow_provider_pglogical.log.formats import UNKNOWN, Watermark
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.protocol.lsn import LSN, Position

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def inferred(
    stamps: Sequence[Watermark], rows: Callable[[], "DataFrame"], *, went_back: bool
) -> Watermark:
    """A changelog's rows tell where it ends. Any other table must be loaded, or reconciled.

    Unless it `went_back`, the table is at least as far as its stamps.
    """
    latest = max(stamps, key=lambda stamp: stamp.commit)
    if not mode_of(latest.layout).only_grows:
        return replace(latest, unbroken_since=UNKNOWN)
    from pyspark.sql import functions as F  # a task that reads watermarks seldom gets here

    place, is_gap = F.struct("_cdc_epoch", "_cdc_commit_lsn"), F.col("_cdc_operation") == "gap"
    ((change, gap),) = (
        rows().agg(F.max(F.when(~is_gap, place)), F.max(F.when(is_gap, place))).collect()
    )
    position = Position(change[0], LSN(change[1] + 1)) if change else UNKNOWN
    gaps = [Position(gap[0], LSN(gap[1]))] if gap else []
    if not went_back:
        origin = max([latest.unbroken_since, *gaps])
        return replace(latest, position=max(position, latest.position), unbroken_since=origin)
    # Without a gap row it has its first origin still. One beyond its rows came with a lost gap row.
    first = min(stamp.unbroken_since for stamp in stamps)
    origin = gaps[0] if gaps else first if not change or first <= position else UNKNOWN
    return replace(latest, position=position, unbroken_since=origin)
