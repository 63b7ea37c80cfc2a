"""How a sink's rows differ from the source's. It is a fold of its own, in the same buckets."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel import matching, records, routing, survey
from airflow_provider_pglogical.kernel.bucket import Bucket
from airflow_provider_pglogical.kernel.decoder import Decoder
from airflow_provider_pglogical.kernel.edit import Lookup, StoredRows
from airflow_provider_pglogical.kernel.events import KEY, OPERATION, ROW, Events, Operation
from airflow_provider_pglogical.kernel.inputs import Inputs, Role, Stream
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.kernel.stored import StoredInput
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.kernel.values import nearest
from airflow_provider_pglogical.kernel.work import run_alone
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.replay import Replay
from airflow_provider_pglogical.plan.job_specs import Comparison, Keys
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.arrays import Ints
from airflow_provider_pglogical.protocol.lsn import Position

_EXAMPLES = 20
_KINDS = ("missing", "extra", "differing")


@dataclass
class _Found:
    """Sums over buckets."""

    counts: Counter[str] = field(default_factory=Counter)  # of rows, and of each kind's keys
    examples: list[tuple[str, str]] = field(default_factory=list)  # each with its kind
    # By attnum: the sum of the hashes of the source's odd values, less that of the sink's.
    checksums: Counter[int] = field(default_factory=Counter)
    rescued: Counter[str] = field(default_factory=Counter)
    out_of_range: Counter[str] = field(default_factory=Counter)

    def add(self, other: "_Found") -> None:
        self.examples += other.examples
        for name in ("counts", "checksums", "rescued", "out_of_range"):
            getattr(self, name).update(getattr(other, name))


@dataclass(frozen=True)
class Compare:
    """Compares one table with a snapshot of the source, and perhaps that with the log's rows."""

    decoder: Decoder  # for the columns that the source has
    stored_layout: Layout
    position: Position
    snapshot: Replay

    def run(self, stored: StoredRows, tasks: Tasks, logged: Sequence[Replay] = ()) -> Comparison:
        layout, definition = self.decoder.layout, self.decoder.definition
        streams = [Stream(Role.CHANGES, ()), Stream.of(Role.ARRIVING, self.snapshot)]
        streams += [Stream.of(Role.LOGGED, each) for each in logged]
        whole, unique = sorted(layout.attnums), definition.unique_columns
        pairing = [whole, unique] if unique and set(unique) <= layout.attnums else []
        inputs = Inputs(self.decoder, streams, layout.key or whole, pairing=pairing)
        reading = StoredInput(inputs, self.stored_layout)
        readers = stored.scan(reading.lookup(None))
        sizes = replace(stored, scan=lambda _: [])  # the scan itself may not be pickled

        def buckets(tasks: Tasks, spread: bool) -> list[_Found]:
            found = survey.take(inputs, survey.Questions(), tasks)
            count = routing.bucket_count(inputs, found, sizes) if spread else 1
            router = routing.Router(inputs, found, reading, _compared, buckets=count)
            return router.run(readers, tasks).results

        total = _Found()
        for each in run_alone(tasks, inputs.size + 2 * stored.size, buckets):
            total.add(each)
        return self._comparison(total, with_log=bool(logged))

    def _comparison(self, found: _Found, *, with_log: bool) -> Comparison:
        layout, counts = self.decoder.layout, found.counts
        missing, extra, differing = (
            Keys(
                counts[kind], tuple(sorted(k for of, k in found.examples if of == kind)[:_EXAMPLES])
            )
            for kind in _KINDS
        )
        # Without a key, an altered row counts as one that is missing and one that is extra.
        comparable = layout.key or counts["rows"] == counts["sink rows"]
        columns = (
            f.name for f in layout.fields if comparable and found.checksums[f.attnum] % 2**64
        )
        return Comparison(
            self.position,
            counts["rows"],
            missing,
            extra,
            differing,
            tuple(columns),
            bool(counts["log differs"]) if with_log else None,
            dict(+found.rescued),
            dict(+found.out_of_range),
        )


def hidden_rows(stored: StoredRows, names: Sequence[str], tasks: Tasks) -> dict[str, int]:
    """`Comparison.hidden`. Each column is read by itself only if the table has any such row."""

    def count(*columns: str) -> int:
        readers = stored.scan(Lookup(columns, hidden=True)) if stored.addressed else []

        def counts(tasks: Tasks, _: bool) -> list[int]:
            return tasks.each(readers, lambda read: sum(map(len, read())))

        return sum(run_alone(tasks, stored.size, counts)) if readers else 0

    return {name: rows for name in names if (rows := count(name))} if count(*names) else {}


def _compared(bucket: Bucket) -> _Found:
    inputs, found = bucket.inputs, _Found()
    source, logged = bucket.rows_left(Role.ARRIVING), bucket.rows_left(Role.LOGGED)
    bucket.require_whole(source)
    sink = bucket.events[bucket.events[OPERATION] == Operation.STORED]
    if inputs.pairing and len(logged):
        # An append-only table gets no updates, so the log says what each of its keys should have.
        places = bucket.paired(source, logged, inputs.pairing)
        source[places >= 0] = logged[places[places >= 0]]
    if inputs.decoder.definition.append_only:  # it may have rows that the source no longer has
        sink, logged = (
            rows[matching.counterparts(rows[KEY], source[KEY]) >= 0] for rows in (sink, logged)
        )
    missing, extra, ours, theirs = _differences(bucket, source, sink)
    for kind, rows in zip(_KINDS, (missing, extra, ours), strict=True):
        keys = rows[np.unique(rows[KEY], return_index=True)[1]][ROW]
        found.counts[kind] = len(keys)
        found.examples += [(kind, key) for key in _as_json(bucket, np.sort(keys)[:_EXAMPLES])]
    found.counts.update({"rows": len(source), "sink rows": len(sink)})
    found.counts["log differs"] = any(map(len, _differences(bucket, source, logged)))
    for sign, rows in zip(
        (1, -1), (ours, theirs) if inputs.keyed else (missing, extra), strict=True
    ):
        for attnum, checksum in _checksums(bucket, rows[ROW]):
            found.checksums[attnum] += sign * checksum
    _count_inexact_values(bucket, sink[ROW], found)
    return found


def _differences(bucket: Bucket, ours: Events, theirs: Events) -> tuple[Events, ...]:
    """The rows that only we have, those that only they have, and both halves of unequal pairs."""
    places = matching.counterparts(ours[KEY], theirs[KEY])
    left, right = ours[places >= 0], theirs[places[places >= 0]]
    differ = ~bucket.same(sorted(bucket.inputs.decoder.layout.attnums), left[ROW], right[ROW])
    return ours[places < 0], np.delete(theirs, places[places >= 0]), left[differ], right[differ]


def _records(bucket: Bucket, rows: Ints) -> Iterator[tuple[Columns, int]]:
    sources = bucket.sources(sorted(bucket.inputs.decoder.layout.attnums), rows)
    return ((columns, part.stop - part.start) for part, columns in bucket.values(sources))


def _as_json(bucket: Bucket, rows: Ints) -> Iterator[str]:
    """Each row's key. Without a key, the row is its own."""
    layout = bucket.inputs.decoder.layout.identifying
    for columns, size in _records(bucket, rows):
        for row in records.to_rows(columns, layout, size).to_pylist():
            known = {name: value for name, value in row.items() if value is not None}
            yield json.dumps(known, ensure_ascii=False, separators=(",", ":"), default=str)


def _checksums(bucket: Bucket, rows: Ints) -> Iterator[tuple[int, int]]:
    """Of each column. A value is tied to its key, so that a swap shows too."""
    layout = bucket.inputs.decoder.layout
    for columns, size in _records(bucket, rows):
        keys = matching.hashes(columns, records.of(layout.key), size, as_key=True) | np.uint64(1)
        for attnum in layout.attnums:
            values = matching.hashes(columns, records.of([attnum]), size, as_key=False)
            yield attnum, int((keys * values).sum())


def _count_inexact_values(bucket: Bucket, rows: Ints, found: _Found) -> None:
    """Rows are equal by their rescued texts, but a query sees the values that stand for those."""
    fields = {each.attnum: each for each in bucket.inputs.decoder.layout.fields}
    for attnum in records.rescued_in(bucket.spool.types):
        for _, columns in bucket.values([(records.of([attnum]), rows)]):
            rescued = arrays.mask(columns[records.rescued(attnum)].is_valid())
            values, name = columns[records.value(attnum)].filter(rescued), fields[attnum].name
            found.rescued[name] += len(values)
            if pa.types.is_decimal(values.type) or pa.types.is_integer(values.type):
                limits = pa.array([*nearest.limits(values.type), None]).cast(values.type)
                found.out_of_range[name] += pc.is_in(values, limits).true_count
