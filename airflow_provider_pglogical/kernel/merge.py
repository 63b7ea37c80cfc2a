"""The one way by which rows get into a table: survey the changes, route the events, fold each
bucket, and fetch the values of the rows that are written."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np

from airflow_provider_pglogical.kernel import events as ev
from airflow_provider_pglogical.kernel import routing, survey, timeline, witnesses
from airflow_provider_pglogical.kernel.bucket import Bucket
from airflow_provider_pglogical.kernel.clock import Clock
from airflow_provider_pglogical.kernel.counts import Counts
from airflow_provider_pglogical.kernel.edit import DivergedError, Edit, Reader, StoredRows
from airflow_provider_pglogical.kernel.events import KEY, MOMENT, ROW, STREAM
from airflow_provider_pglogical.kernel.folds import Fold, Folded
from airflow_provider_pglogical.kernel.inputs import TIMELINE, Inputs, Role
from airflow_provider_pglogical.kernel.output import Output
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.kernel.stored import StoredInput
from airflow_provider_pglogical.kernel.survey import Questions, Survey
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.kernel.work import Outcome, Stage, Work
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.formats import BasePart

# One task reads the keys of so many rows in about the time that spreading the work would take.
_ONE_TASK_KEYS = 30_000_000
_UNKNOWN_VALUE = "they left a large value unchanged, and the log does not have it for that time"


@dataclass(frozen=True)
class Merge(Work):
    """Fold events into a table. A load is the same, with no stored rows."""

    inputs: Inputs
    fold: Fold
    output: Output
    stored: StoredInput | None = None
    replace: bool = False
    reads_values: bool = False  # the fold needs the stored rows whole, and every change to them
    latest: datetime | None = None  # of a history table's times so far

    @property
    def reads_stored(self) -> bool:  # type: ignore[override]
        return self.stored is not None

    @property
    def size(self) -> int:
        return self.inputs.size

    def fits_one_task(self, stored: StoredRows) -> bool:
        if self.replace or self._meets_all_rows:
            return super().fits_one_task(stored)
        return not stored.addressed or stored.count <= _ONE_TASK_KEYS

    def run(
        self, stored: StoredRows | None, stage: Stage, tasks: Tasks, *, spread: bool
    ) -> Outcome:
        merge = self._with(stored, tasks) if stored else self
        return merge._run(stored, stage, tasks, spread)

    def _with(self, stored: StoredRows, tasks: Tasks) -> "Merge":
        assert self.stored
        others = () if self.replace else tuple(stored.other_columns)
        output = replace(self.output, addressed=stored.addressed, other_columns=others)
        inputs = witnesses.with_guesses(self.stored, stored, tasks)
        own = replace(self.stored, inputs=inputs, other_columns=others)
        return replace(self, inputs=inputs, output=output, stored=own)

    def _run(self, stored: StoredRows | None, stage: Stage, tasks: Tasks, spread: bool) -> Outcome:
        inputs = self.inputs if spread else replace(self.inputs, decoded={})
        found = survey.take(inputs, self._questions, tasks)
        clock = Clock.as_committed(self.inputs.removals)
        if self._questions.commits:
            clock = Clock.monotonic(self.inputs.removals, found.commits, self.latest)
        readers = self._readers(stored, found) if stored else []
        inputs = replace(inputs, doubts=(*inputs.doubts, *found.unread))
        inputs, numbers = _without_needless_parts(inputs, found), range(len(inputs.streams))
        router = routing.Router(
            inputs,
            replace(found, commits=[], lacking=None),
            self.stored,
            partial(self._of_bucket, clock, stage),
            partial(self._of_lone, clock, stage),
            [n for n in numbers if inputs.keyed and not (n == TIMELINE and self.reads_values)],
            routing.bucket_count(inputs, found, stored) if spread else 1,
        )
        results, counts = router.run(readers, tasks)
        total = self._total(counts)
        total = Counts.total([total, *(own for _, own in results)])
        return Outcome([staged for staged, _ in results], total, clock.latest)

    @property
    def _meets_all_rows(self) -> bool:
        takes_all = any(removal.leaves is None for removal in self.inputs.removals)
        return takes_all and bool(self.stored or self.inputs.pairing)

    @property
    def _presumes_rows(self) -> bool:
        """A sink that removes rows by key is told the changed keys, whether it has them or not."""
        needs_rows = self.output.addressed or self.output.other_columns or self.reads_values
        return not (needs_rows or self.inputs.removals or self.replace)

    @property
    def _questions(self) -> Questions:
        attnums, inputs = self.output.layout.attnums, self.inputs
        outlives = self.fold.keeps_deleted and inputs.keyed
        return Questions(
            contested=not self._meets_all_rows,
            any_change=bool(self.stored and (inputs.removals or inputs.incomplete or outlives)),
            lacking=self._presumes_rows,
            commits=self.reads_values and cdc_columns.VALID_TO in attnums,
        )

    def _readers(self, stored: StoredRows, found: Survey) -> list[Reader]:
        assert self.stored
        keys = found.lacking if self._presumes_rows else found.contested
        if keys and not keys.count and not self.replace:
            return []
        attnums = None if self.reads_values or self.replace else found.unchanged
        return list(stored.scan(self.stored.lookup(keys, attnums)))

    def _of_lone(
        self, clock: Clock, stage: Stage, batches: Iterable[Columns]
    ) -> tuple[Any, Counts]:
        counts = Counts()

        def edits() -> Iterator[Edit]:
            for columns in batches:
                events = timeline.dated(ev.of(columns), self.inputs, clock)
                counts.written += int(np.sum(~ev.is_stored(events)))
                yield Edit(self.output.rows(columns, events))

        return stage(edits()), counts

    def _of_bucket(self, clock: Clock, stage: Stage, bucket: Bucket) -> tuple[Any, Counts]:
        events = timeline.of(bucket, clock)
        if self._presumes_rows:
            events = timeline.with_presumed_rows(events, self.inputs)
        # Nobody could see any but a key's last event of each transaction.
        unseen = ~ev.is_last(events) & (events[MOMENT] == ev.following(events[MOMENT]))
        # A table that was tampered with may have a key twice. Its row is then written anew.
        twins, events = events[unseen & ev.is_stored(events)], events[~unseen]
        folded = self.fold(bucket, events)
        if bucket.lost[(events if self.reads_values else folded.added)[ROW]].any():
            target = self.output.layout.target
            raise DivergedError(f"{target} lacks a row whose large value is needed.")
        kept = events[ev.is_stored(events) & ~np.isin(events[ROW], folded.removed[ROW])]
        if not (self.reads_values or self.replace):  # only the keys of those rows were read
            twins = twins[~np.isin(twins[KEY], kept[KEY])]
        again = kept if self.replace else kept[np.isin(kept[KEY], twins[KEY])]
        removed = np.concatenate([folded.removed[ROW], twins[ROW], again[ROW]])

        def edits() -> Iterator[Edit]:
            if not self.replace:
                yield from (Edit(remove=rows) for rows in self.output.removed(bucket, removed))
            for each in (Folded(again, again, again[ROW]), folded):
                yield from map(Edit, self.output.added(bucket, each))

        gone = np.sum(~np.isin(folded.removed[KEY], folded.added[KEY]))
        counts = Counts(written=len(folded.added) + int(gone))
        if self.inputs.incomplete and bucket.lost[bucket.events[STREAM] == TIMELINE].any():
            counts.skipped.append(_UNKNOWN_VALUE)
        return stage(edits()), counts

    def _total(self, by_stream: dict[int, Counts]) -> Counts:
        """A load counts what it loads, and a mirror also the partitions that come and go."""

        def of(*roles: Role) -> Counts:
            numbers = (number for role in roles for number in self.inputs.numbers(role))
            return Counts.total(by_stream[n] for n in numbers if n in by_stream)

        total, arriving, leaving = of(Role.CHANGES, Role.NAMED), of(Role.ARRIVING), of(Role.LEAVING)
        if self.reads_values or self.inputs.numbers(Role.NAMED):
            return total
        if self.replace:
            return replace(arriving, skipped=total.skipped)
        total.inserts += arriving.inserts - arriving.deletes
        total.deletes += leaving.inserts - leaving.deletes
        total.rescued += arriving.rescued
        return total


def _without_needless_parts(inputs: Inputs, found: Survey) -> Inputs:
    """A repair needs only those parts of the base that may have its keys."""
    bounds = found.contested.bounds if found.contested else None
    if not inputs.numbers(Role.NAMED):
        return inputs

    def is_needed(part: object) -> bool:
        if not isinstance(part, BasePart):
            return True
        if inputs.names_later_changes and not found.unchanged:  # which then say all
            return False
        if not (bounds and isinstance(bounds[0], int)) or part.low is None or part.high is None:
            return True
        return bool(part.low <= bounds[1] and part.high >= bounds[0])

    streams = [each._replace(parts=list(filter(is_needed, each.parts))) for each in inputs.streams]
    return replace(inputs, streams=streams)
