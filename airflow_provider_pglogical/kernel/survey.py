"""A first pass over the changes, on keys alone. It learns what no one bucket can know."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.kernel import events, records
from airflow_provider_pglogical.kernel.clock import Clock
from airflow_provider_pglogical.kernel.decoder import ChunkSlice, Part
from airflow_provider_pglogical.kernel.events import Operation
from airflow_provider_pglogical.kernel.inputs import TIMELINE, Inputs, Role
from airflow_provider_pglogical.kernel.key_set import KeySet
from airflow_provider_pglogical.kernel.matching import Hashes
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.kernel.tasks import Tasks, packed
from airflow_provider_pglogical.log import bases
from airflow_provider_pglogical.plan.doubts import Doubt
from airflow_provider_pglogical.protocol.arrays import Ints, Mask

_MOST_TASKS = 16  # each brings its key sets to the driver
_UNORDERED = ("float", "double", "array", "boolean")


@dataclass(frozen=True)
class Questions:
    """What a survey is to find out."""

    contested: bool = False  # which keys have more to them than one new row
    any_change: bool = False  # even an insert contests its key
    lacking: bool = False
    commits: bool = False  # their times


@dataclass
class Survey:
    """What the first pass found."""

    # The keys whose events must meet, and that may have a stored row. None stands for all.
    contested: KeySet | None
    lacking: KeySet | None  # the keys whose stored rows may have a value that a change left out
    unchanged: set[int] = field(default_factory=set)  # the attnums of such values
    tombstones: int = 0
    moves: list[Hashes] = field(default_factory=list)  # of old and new keys, where values go along
    commits: list[Ints] = field(default_factory=list)  # LSNs and times
    unread: list[Doubt] = field(default_factory=list)  # for the chunks that are left out

    def update(self, other: "Survey") -> None:
        if self.contested and other.contested:
            self.contested.update(other.contested)
        if self.lacking and other.lacking:
            self.lacking.update(other.lacking)
        self.unchanged |= other.unchanged
        self.tombstones += other.tombstones
        self.moves += other.moves
        self.commits += other.commits
        self.unread += other.unread

    def skip(self, part: Part, why: str) -> None:
        if isinstance(part, ChunkSlice):
            self.unread.append(
                Doubt(part.chunk.first_lsn, part.chunk.last_lsn + 1, part.chunk.leaf)
            )


def take(inputs: Inputs, questions: Questions, tasks: Tasks) -> Survey:
    parts = [each for each in inputs.parts if _has_answers(inputs, questions, *each)]
    capacity = sum(part.extent.rows for _, part in parts)
    share = max(sum(part.extent.size for _, part in parts) // _MOST_TASKS, 64 << 20)
    groups = packed(parts, lambda each: each[1].extent.size, share)
    look = partial(_look, inputs, questions, capacity)
    survey, *others = tasks.each(groups, look) if groups else [look([])]
    for other in others:
        survey.update(other)
    return survey


def homes(moves: Sequence[Hashes]) -> Callable[[Hashes], Hashes]:
    """Keys that values move between share a bucket. The function gives them all one hash."""
    nodes, ends = np.unique(np.concatenate([np.zeros(0, np.uint64), *moves]), return_inverse=True)
    labels = np.arange(len(nodes))
    while ((pairs := labels[ends].reshape(-1, 2))[:, 0] != pairs[:, 1]).any():
        np.minimum.at(labels, pairs.max(1), pairs.min(1))
        labels = events.chain_ends(labels)
    return partial(_replaced, nodes, nodes[labels])


def _replaced(old: Hashes, new: Hashes, hashes: Hashes) -> Hashes:
    if not len(old):
        return hashes
    places = old.searchsorted(hashes).clip(max=len(old) - 1)
    return np.where(old[places] == hashes, new[places], hashes)


def _has_answers(inputs: Inputs, questions: Questions, stream: int, part: Part) -> bool:
    if isinstance(part, ChunkSlice) and part.chunk.inserts < part.extent.rows:
        return True
    if stream == TIMELINE and (questions.commits or inputs.incomplete):
        return True
    return questions.contested and _always_contests(inputs, questions, stream, part)


def _always_contests(inputs: Inputs, questions: Questions, stream: int, part: Part) -> bool:
    if inputs.numbers(Role.NAMED):
        return inputs.streams[stream].role is Role.NAMED
    return questions.any_change or (inputs.origin_filtered and isinstance(part, ChunkSlice))


def _look(
    inputs: Inputs, questions: Questions, capacity: int, parts: Iterable[tuple[int, Part]]
) -> Survey:
    contested, lacking_keys = (
        KeySet(capacity) if asked else None for asked in (questions.contested, questions.lacking)
    )
    survey = Survey(contested, lacking_keys)
    for stream, part in parts:
        always, halves = _always_contests(inputs, questions, stream, part), []
        for columns in inputs.read(stream, part, partial(survey.skip, part), keys_only=True):
            operations = columns[events.OPERATION].to_numpy()
            hashes = inputs.hashes(columns, len(operations))
            carries = records.flag(columns, events.CARRIES, len(hashes))
            unchanged = records.unchanged_in(columns)
            lacking = carries | records.lacks_any(columns, len(hashes))
            # A repair writes no other keys than the named ones, whose values may come from these.
            changed = carries if inputs.numbers(Role.NAMED) else operations > Operation.INSERT
            if survey.contested:
                _add(survey.contested, inputs, columns, hashes, changed | carries | always)
            if survey.lacking and stream == TIMELINE:
                _add(survey.lacking, inputs, columns, hashes, lacking)
            if stream == TIMELINE and questions.commits:
                survey.commits.append(Clock.commits_of(columns))
            survey.unchanged |= set(unchanged)
            survey.tombstones += int((operations == Operation.DELETE).sum())
            halves.append(hashes[carries])
        if len(halves) == 2:
            survey.moves.append(np.stack(halves, 1).ravel())
    return survey


def _add(keys: KeySet, inputs: Inputs, columns: Columns, hashes: Hashes, chosen: Mask) -> None:
    if not chosen.any():
        return
    layout = inputs.decoder.layout
    own = {name: columns[name].filter(chosen) for name in map(records.value, layout.key)}
    ordered = next(iter(own.values()), None)
    if ordered and not layout.typed:
        is_integer = (
            bases.integer_key(inputs.decoder.definition) and not layout.key_fields[0].hashed
        )
        ordered = ordered.cast(pa.int64()) if is_integer else None
    elif ordered and layout.key_fields[0].type.startswith(_UNORDERED):
        ordered = None
    keys.add(hashes[chosen], pa.table(own), ordered)
