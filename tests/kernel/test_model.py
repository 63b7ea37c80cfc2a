"""The kernel against a plain model, which only looks at the whole table after each commit.

Each seed draws keys and their changes, unchanged values, truncations of the table and of its leaves,
lost changes, DDL, and a split into windows, chunks, batches and buckets.
"""

from collections import Counter
from dataclasses import replace

import pytest

from airflow_provider_pglogical.kernel import routing, spool
from airflow_provider_pglogical.kernel.clock import microseconds
from airflow_provider_pglogical.kernel.decoder import Decoder
from airflow_provider_pglogical.kernel.folds import LastRows, Versions
from airflow_provider_pglogical.kernel.inputs import Inputs, Role, Stream
from airflow_provider_pglogical.kernel.merge import Merge
from airflow_provider_pglogical.kernel.output import Output
from airflow_provider_pglogical.kernel.stored import StoredInput
from airflow_provider_pglogical.kernel.tasks import InProcess
from airflow_provider_pglogical.log import cdc_columns as cdc
from airflow_provider_pglogical.log.layout import Field, Layout, lake_type
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.protocol.lsn import LSN
from tests.kernel.sink import Sink
from tests.kernel.source import Source

COLUMNS = {"mirror": {}, "metadata": cdc.METADATA, "soft": cdc.SOFT, "history": cdc.HISTORY}
UNTRACKED = 4


def model(commits):
    """Each key's versions, with the LSNs at which they began and ended; and its last change."""
    versions, current, last_change = [], {}, {}
    for commit in commits:
        rows = {row[0]: row for row in commit.rows}
        for key in rows.keys() | current.keys():
            was, now = current.get(key), rows.get(key)
            if was and now and tracked(was["row"]) == tracked(now):
                was["row"] = now
            else:
                if was:
                    current.pop(key)["until"] = commit.lsn
                if now:
                    current[key] = {"row": now, "since": commit.lsn, "until": None}
                    versions.append(current[key])
            if key in commit.touched or not now:
                last_change[key] = (now or was["row"], commit.lsn, not now)
    return versions, last_change


def tracked(row):
    return row[: UNTRACKED - 1] + row[UNTRACKED:]


class Table:
    """One table of a sink, and what a planner would ask of the kernel for it."""

    def __init__(self, source, mode, *, typed):
        self.source, self.mode, self.typed = source, mode, typed
        self.sink, self.latest = Sink(addressed=typed and source.chance.random() < 0.7), None
        self.sink.commit(self.layout("b"), [], replace=True)

    def layout(self, second_name):
        columns, key = self.source.definition.columns, self.source.definition.key
        fields = [Field(c.attnum, c.name, lake_type(c)) for c in columns]
        fields[1] = replace(fields[1], name=second_name)
        fields += (Field(n, name, cdc.TYPES[n][0]) for n, name in COLUMNS[self.mode].items())
        key += (cdc.TIME, cdc.LSN) if self.mode == "history" else ()
        return Layout("s.t", tuple(fields), key, self.typed)

    def merge(self, streams, removals, *, rewrites=False):
        source, chance = self.source, self.source.chance
        layout = self.layout(chance.choice("abc"))
        attnums = [field.attnum for field in layout.source_fields]
        decoder = Decoder(source.store, source.definition, replace(layout, key=layout.source_key))
        inputs = Inputs(decoder, streams, layout.source_key or attnums, removals)
        plain = self.mode == "mirror" or (self.mode == "metadata" and source.keyed and not removals)
        fold = LastRows(self.mode == "soft", None if plain else attnums)
        if self.mode == "history":
            fold = Versions([n for n in attnums if n != UNTRACKED], [], [UNTRACKED])
        stored = StoredInput(inputs, self.sink.layout, rewrites)
        return Merge(inputs, fold, Output(layout, 0), stored, rewrites, not plain, self.latest)

    def apply(self, streams, removals, *, rewrites=False, spread=False):
        merge = self.merge(streams, removals, rewrites=rewrites)
        staged, _, self.latest = merge.run(
            self.sink.stored_rows(), list, InProcess(), spread=spread
        )
        edits = [edit for task in staged for edit in task]
        self.sink.commit(merge.output.layout, edits, replace=rewrites)

    def rows(self, *more):
        """Each as the source would print it, and then its values of these `_cdc_*` columns."""

        def plain(attnum, value):
            if value is None or attnum < cdc.FIRST:
                return value if value is None else str(value)
            if attnum == cdc.DELETED:
                return value in (True, "true")
            return int(LSN.parse(value)) if attnum == cdc.LSN and not self.typed else value

        return [
            (tuple(plain(n, row.get(n)) for n in range(1, 6)), *(plain(n, row[n]) for n in more))
            for row in self.sink.texts()
        ]

    def assert_as_modelled(self):
        source = self.source
        if self.mode == "mirror" or not source.keyed:
            rows = self.rows(cdc.DELETED) if self.mode == "soft" else self.rows()
            assert Counter(row for row, *gone in rows if not any(gone)) == Counter(source.rows)
            return
        versions, last_change = model(source.commits)
        if self.mode == "metadata":
            live = [(row, lsn) for row, lsn, gone in last_change.values() if not gone]
            assert Counter(self.rows(cdc.LSN)) == Counter(live)
        elif self.mode == "soft":
            assert Counter(self.rows(cdc.LSN, cdc.DELETED)) == Counter(last_change.values())
        else:
            self._assert_versions(versions)

    def _assert_versions(self, versions):
        found = self.rows(cdc.LSN, cdc.TIME, cdc.VALID_TO)
        expected = {(each["row"], each["since"]): each["until"] for each in versions}
        assert Counter(row[:2] for row in found) == Counter(expected.keys())
        times = {(lsn, start) for _, lsn, start, _ in found}
        times |= {
            (expected[row, lsn], end) for row, lsn, _, end in found if end or expected[row, lsn]
        }
        assert len(dict(times)) == len(times), "a commit has two times"
        in_order = [time for _, time in sorted(times)]
        assert in_order == sorted(in_order)
        committed = {commit.lsn: commit.time for commit in self.source.commits}
        assert not self.typed or all(microseconds(time) >= committed[lsn] for lsn, time in times)


def windows(source):
    """The streams and removals of each window."""
    chance = source.chance
    for _ in range(5):
        before = list(source.rows)
        for _ in range(chance.choice([1, 4, 15])):
            source.width = max(source.width, 4 + (chance.random() < 0.03))
            source.transaction()
        parts, removals = source.window()
        streams = [Stream(Role.CHANGES, parts)]
        for number, removal in enumerate(removals):
            gone = [r for r in before if removal.leaves is None or int(r[0]) % 2 in removal.leaves]
            before = [row for row in before if row not in gone]
            if removal.leaves and gone:
                streams.append(Stream(Role.LEAVING, source.base(gone), number))
        if chance.random() < 0.25:  # the log misses a transaction, and then has a new base
            source.transaction(sent=False)
            streams.append(Stream(Role.ARRIVING, source.base(source.rows)))
            removals.append(source.removal("missing"))
        yield streams, removals


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    def draw(seed, *, keyed):
        source = Source(seed, Store(str(tmp_path / str(seed))), keyed=keyed)
        monkeypatch.setattr(routing, "BUCKET_EVENTS", source.chance.choice([20, 1000]))
        monkeypatch.setattr(spool, "BATCH_BYTES", source.chance.choice([600, 1 << 20]))
        return source

    return draw


MORE_SEEDS = [pytest.param(range(n, n + 97), marks=pytest.mark.slow) for n in range(12, 400, 97)]


@pytest.mark.parametrize("seeds", [range(12), *MORE_SEEDS])
@pytest.mark.parametrize("keyed", [True, False], ids=["keyed", "keyless"])
def test_every_mode_has_what_the_model_has(drawn, seeds, keyed):
    for seed in seeds:
        source = drawn(seed, keyed=keyed)
        modes = [mode for mode in COLUMNS if keyed or mode != "history"]
        tables = [Table(source, mode, typed=source.chance.random() < 0.7) for mode in modes]
        for streams, removals in windows(source):
            for table in tables:
                rewrites, spread = source.chance.random() < 0.1, source.chance.random() < 0.7
                table.apply(streams, removals, rewrites=rewrites, spread=spread)
                table.assert_as_modelled()


@pytest.mark.parametrize("keyed", [True, False], ids=["keyed", "keyless"])
def test_a_base_and_its_changes_load_to_the_sources_rows(drawn, keyed):
    for seed in range(30):
        source = drawn(seed, keyed=keyed)
        source._truncate = source._update  # a replay starts after the last one
        for _ in range(10):
            source.transaction(sent=False)
        base = source.base(source.rows)
        for _ in range(source.chance.choice([0, 3, 40])):
            source.transaction()
        table = Table(source, "mirror", typed=seed % 2 == 0)
        layout = table.layout("b")
        streams = [Stream(Role.CHANGES, ()), Stream(Role.ARRIVING, base + source.window()[0])]
        decoder = Decoder(source.store, source.definition, layout)
        inputs = Inputs(decoder, streams, layout.key or range(1, 5), [source.removal("missing")])
        load = Merge(inputs, LastRows(), Output(layout), replace=True)
        staged, counts, _ = load.run(None, list, InProcess(), spread=seed % 3 > 0)
        table.sink.commit(layout, [edit for task in staged for edit in task], replace=True)
        table.assert_as_modelled()
        assert counts.inserts - counts.deletes == len(source.rows)
