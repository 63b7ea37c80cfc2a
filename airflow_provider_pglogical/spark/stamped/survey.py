"""A first pass over the changes to be tracked: their counts, their keys, and their times."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession

from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.kernel import records, statistics
from airflow_provider_pglogical.kernel.decoder import ChunkSlice, Decoder
from airflow_provider_pglogical.kernel.stamping import microseconds
from airflow_provider_pglogical.kernel.statistics import ChangeStatistics
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.plan.plan import Plan
from airflow_provider_pglogical.protocol.arrays import Ints
from airflow_provider_pglogical.spark import executors
from airflow_provider_pglogical.spark.replay import BROADCAST_KEYS, tasks_of

# Every writer can look these up, and takes values for equal just when Arrow does.
_PLAIN_KEYS = ("int", "smallint", "integer", "bigint", "uuid", "string", "text")


@dataclass
class Survey:
    """What the first pass found."""

    counted: ChangeStatistics = field(default_factory=ChangeStatistics)
    first_keys: pa.Array | None = None  # the values of the first key column, if they are few
    unreadable: dict[ChunkSlice, str] = field(default_factory=dict)  # each with the error
    # Of a history table: as in `Stamping`, then the time of each ending, and the latest of all.
    held: tuple[Ints, Ints] | None = None
    ending_times: list[int] = field(default_factory=list)
    latest: int | None = None


class _Seen(NamedTuple):
    part: ChunkSlice
    counted: ChangeStatistics
    first_keys: list[pa.Array]
    commits: list[Ints]  # pairs of an LSN and a time
    error: str | None = None


class _Timeline(NamedTuple):
    """The times that a history table has already, or gets from elsewhere than its changes."""

    latest: int
    removals: list[tuple[int, int, bool]]  # an LSN, a time, and whether it is a reconciliation


def take(spark: SparkSession, decoder: Decoder, parts: Sequence[ChunkSlice], plan: Plan) -> Survey:
    layout, latest = plan.watermark.layout, plan.watermark.latest
    times = [microseconds(removal.time) for removal in plan.removals]
    timeline = None
    if cdc_columns.VALID_TO in layout.attnums:
        removals = zip(plan.removals, times, strict=True)
        timeline = _Timeline(
            microseconds(latest) if latest else 0,
            [(removal.lsn, time, removal.operation == "missing") for removal, time in removals],
        )
    plain = bool(layout.key) and layout.key_fields[0].type in _PLAIN_KEYS
    few = sum(part.extent.rows for part in parts) <= BROADCAST_KEYS
    look = partial(_look, statistics.without_safe_columns(decoder), plain and few, plan.incomplete)
    conclude = partial(_conclude, timeline, times)
    if not parts:
        return conclude([])
    return executors.combine(spark, parts, look, conclude, len(tasks_of(parts)))


def _look(decoder: Decoder, with_keys: bool, incomplete: bool, part: ChunkSlice) -> _Seen:
    seen = _Seen(part, ChangeStatistics(), [], [])
    try:
        for columns in decoder.decode(part):
            seen.counted.add(statistics.of(decoder, part, columns))
            lsns, times = (columns[n].to_numpy() for n in (records.COMMIT_LSN, records.COMMIT_TIME))
            first = np.flatnonzero(np.diff(lsns, prepend=-1))
            seen.commits.append(np.stack([lsns[first], times[first]], 1))
            if with_keys:
                seen.first_keys.append(columns[records.value(decoder.layout.key[0])])
    except PglogicalError as error:
        if isinstance(error, TransientError) or not incomplete:
            raise
        return _Seen(part, ChangeStatistics(), [], [], str(error))
    return seen


def _conclude(timeline: _Timeline | None, times: list[int], parts: Iterable[_Seen]) -> Survey:
    survey, keys, commits = Survey(ending_times=times), [], []
    for seen in parts:
        survey.counted.add(seen.counted)
        keys += seen.first_keys
        commits += seen.commits if timeline else []
        if seen.error:
            survey.unreadable[seen.part] = seen.error
    if keys:
        distinct = pc.unique(pa.chunked_array(keys))
        ascii_only = (
            pa.types.is_integer(distinct.type) or pc.all(pc.string_is_ascii(distinct)).as_py()
        )
        survey.first_keys = distinct if ascii_only else None
    if timeline:
        _hold(survey, timeline, commits)
    return survey


def _hold(survey: Survey, timeline: _Timeline, commits: list[Ints]) -> None:
    """Commit times can go back where LSNs go forward. None is to be earlier than one before it."""
    removals = np.array([each[:2] for each in timeline.removals], np.int64).reshape(-1, 2)
    lsns, times = np.concatenate([*commits, removals]).T
    order = np.argsort(lsns, kind="stable")
    held = np.empty_like(times)
    held[order] = np.maximum(np.maximum.accumulate(times[order]), timeline.latest)
    count = len(times) - len(removals)
    late, first = np.unique(lsns[:count][(held > times)[:count]], return_index=True)
    survey.held = (late, held[:count][(held > times)[:count]][first]) if len(late) else None
    survey.ending_times = held[count:].tolist()
    if timeline.removals and timeline.removals[-1][2]:
        # Its LSN may be that of an earlier version too, so its time must not be.
        before = int(held[:-1].max(initial=timeline.latest))
        survey.ending_times[-1] = max(survey.ending_times[-1], before + 1)
    survey.latest = max([timeline.latest, int(held.max(initial=0)), *survey.ending_times])
