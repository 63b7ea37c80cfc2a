"""A subject's rows in a sink's table, whatever its mode."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.config.sinks.lake import lake_name
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.counts import Counts
from airflow_provider_pglogical.kernel.edit import ADDRESS, Edit, Lookup, Reader, StoredRows
from airflow_provider_pglogical.kernel.erasure import lives, logged
from airflow_provider_pglogical.kernel.erasure.sieve import Sieve, Texts, Trace, TraceKind, Traces
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.kernel.values import lake_types, printing
from airflow_provider_pglogical.kernel.work import Outcome, Stage, Work
from airflow_provider_pglogical.log import cdc_columns, data_files, erasures, hashing
from airflow_provider_pglogical.log.erasures import LAST, Moment, Sought
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import RESCUED, Field, Layout
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.plan.plan import Plan
from airflow_provider_pglogical.protocol import arrays, oids
from airflow_provider_pglogical.protocol import messages as m
from airflow_provider_pglogical.protocol.arrays import Mask
from airflow_provider_pglogical.protocol.lsn import LSN

_OPERATIONS = {name: code for code, name in m.OPERATIONS.items()}
_MAP = lake_types.arrow_type("map<string,string>")
_PLACING = (cdc_columns.OPERATION, cdc_columns.TIME, cdc_columns.LSN, cdc_columns.DELETED)


@dataclass(frozen=True)
class Search:
    """Looks for one subject in a table that is at one watermark. It can be pickled."""

    sieve: Sieve
    mark: Watermark
    of_this_log: bool  # or else its position means nothing
    deleted: bool = False  # it reads the rows that a lake has only marked as deleted

    def readers(self, stored: StoredRows, *, removing: bool = False) -> list[tuple[Self, Reader]]:
        """Each with the search that its rows are for."""
        names = self._names
        if removing and not stored.addressed:
            names = list(dict.fromkeys([*names, *_identifying(self.mark.layout)]))
        found = []
        for search in [self, replace(self, deleted=True)][: 1 + stored.addressed]:
            lookup = Lookup(
                names, search.hits, self._names, keys=self._keys, deleted=search.deleted
            )
            if removing and search.deleted and self.sieve.subject.sweeps:
                lookup = Lookup(names, deleted=True)
            found += [(search, reader) for reader in stored.scan(lookup)]
        return found

    def traces(self, rows: pa.RecordBatch) -> Traces:
        if self.mark.layout.changelog:
            return self._changes(rows)
        return self.sieve.rows(partial(self._texts, rows), len(rows), partial(self._place, rows))

    def hits(self, rows: pa.RecordBatch) -> Mask:
        return np.isin(np.arange(len(rows)), [row for row, _ in self.traces(rows)])

    def erased(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        if self.deleted and self.sieve.subject.sweeps:
            return rows
        chosen = {row for row, trace in self.traces(rows) if self.sieve.erases(trace)}
        return rows.take(pa.array(sorted(chosen), pa.int64()))

    @property
    def is_possible(self) -> bool:
        """Whether the table has the subject's column or its key."""
        subject = self.sieve.subject
        has_key = subject.keyed and all(map(self._field, subject.key))
        return self.mark.layout.changelog or has_key or bool(self._field(subject.column))

    def _field(self, sought: Sought) -> Field | None:
        layout = self.mark.layout
        fields = {each.attnum: each for each in layout.source_fields}
        if layout.relation == self.sieve.subject.relation and sought.column.attnum:
            return fields.get(sought.column.attnum)
        by_name = {each.name: each for each in fields.values()}
        names = map(lake_name if layout.typed else str, sought.names)
        return next((by_name[name] for name in names if name in by_name), None)

    @cached_property
    def _names(self) -> list[str]:
        layout, subject = self.mark.layout, self.sieve.subject
        if layout.changelog:
            return [field.name for field in layout.fields]
        own = filter(None, map(self._field, (subject.column, *subject.key)))
        fields = [*own, *(field for field in layout.fields if field.attnum in _PLACING)]
        return list(dict.fromkeys([*(field.name for field in fields), *[RESCUED] * layout.typed]))

    @property
    def _keys(self) -> pa.Table | None:
        layout, firsts = self.mark.layout, self.sieve.firsts
        field = self._field(self.sieve.subject.key[0]) if layout.source_key else None
        if field is None or firsts is None or field != layout.key_fields[0] or field.hashed:
            return None
        if not layout.typed or field.type == "string":
            return pa.table({field.name: pa.array(firsts, pa.string())})
        if field.type not in ("int", "bigint") or field.base_oid == oids.BOOL:
            return None
        kind, integers = lake_types.arrow_type(field.type), self.sieve.first_integers
        limit = 1 << kind.bit_width - 1
        return pa.table({field.name: pa.array([n for n in integers if -limit <= n < limit], kind)})

    def _texts(self, rows: pa.RecordBatch, sought: Sought) -> pa.Array | None:
        if (field := self._field(sought)) is None:
            return None
        columns = records.from_rows(rows, replace(self.mark.layout, fields=(field,)))
        texts = printing.printed(columns[records.value(field.attnum)], sought.column.base_oid)
        if (rescued := columns.get(records.rescued(field.attnum))) is not None:
            texts = pc.coalesce(rescued.cast(pa.large_binary()), texts)
        return self.sieve.in_form(texts, sought, is_hashed=field.hashed)

    def _place(self, rows: pa.RecordBatch, row: int) -> tuple[Moment | None, TraceKind]:
        if self.deleted:
            return None, "state"
        own = {f.attnum: rows[f.name][row] for f in self.mark.layout.fields if f.attnum in _PLACING}
        if not own:
            return erasures.before(self.mark.position) if self.of_this_log else (0, 0, 0), "state"
        commit = self._commit(own[cdc_columns.TIME], own[cdc_columns.LSN])
        if cdc_columns.DELETED in own and own[cdc_columns.DELETED].as_py() in (True, "t"):
            return (*commit, -1), "version"  # it has the values from before that transaction
        kinds: dict[str, TraceKind] = {"insert": "first version", "snapshot": "state"}
        return (*commit, LAST), kinds.get(own[cdc_columns.OPERATION].as_py(), "version")

    def _commit(self, time: pa.Scalar, lsn: pa.Scalar) -> tuple[int, int]:
        at, number = time.as_py(), lsn.as_py()
        if not self.mark.layout.typed:
            at, number = datetime.fromisoformat(at), int(LSN.parse(number))
        return self.sieve.subject.epochs.of(at, number), number

    def _changes(self, rows: pa.RecordBatch) -> Traces:
        """Of a changelog. Its rows for truncations and gaps are about no row."""
        names = pa.array(list(_OPERATIONS))
        numbers = pc.index_in(rows["_cdc_operation"], names)
        indexes = np.flatnonzero(arrays.mask(numbers.is_valid()))
        operations = np.array(list(_OPERATIONS.values()))[numbers.drop_null().to_numpy()]
        changes = rows.take(indexes)

        def moment(row: int) -> Moment | None:
            time, lsn = changes["_cdc_commit_time"][row], changes["_cdc_commit_lsn"][row]
            place = int(changes["_cdc_position"][row].as_py())
            return None if self.deleted else (*self._commit(time, lsn), place)

        traces = self.sieve.changes(operations, *self._sides(changes), moment)
        return ((int(indexes[row]), trace) for row, trace in traces)

    def _sides(self, changes: pa.RecordBatch) -> tuple[Texts, Texts]:
        def parsed(name: str, kind: pa.DataType) -> pa.Array:
            if self.mark.layout.typed:
                return changes[name].cast(kind)
            return pa.array([text and json.loads(text) for text in changes[name].to_pylist()], kind)

        old, new = parsed("_cdc_old", _MAP), parsed("_cdc_new", _MAP)
        unchanged = parsed("_cdc_unchanged", pa.list_(pa.string()))

        def texts(side: pa.Array, sought: Sought) -> pa.Array:
            found = pc.coalesce(*(pc.map_lookup(side, name, "first") for name in sought.names))
            is_hashed = not self.mark.layout.withheld.keys().isdisjoint(sought.names)
            return self.sieve.in_form(found, sought, is_hashed=is_hashed)

        def new_texts(sought: Sought) -> pa.Array:
            named = pc.is_in(unchanged.flatten(), pa.array(sought.names))
            lacking = np.isin(np.arange(len(new)), pc.list_parent_indices(unchanged).filter(named))
            return pc.if_else(lacking, texts(old, sought), texts(new, sought))

        return partial(texts, old), new_texts


def traces_in(search: Search, stored: StoredRows, tasks: Tasks) -> list[Trace]:
    def read(task: tuple[Search, Reader]) -> list[Trace]:
        return [trace for rows in task[1]() for _, trace in task[0].traces(rows)]

    return [trace for each in tasks.each(search.readers(stored), read) for trace in each]


@dataclass(frozen=True)
class Erase(Work):
    """Remove the rows of the erasures that a table has not had yet."""

    searches: Sequence[Search]
    replace = False
    reads_stored = True

    @classmethod
    def of(cls, plan: Plan, hash_key: str | None) -> Self:
        table_log, log, mark, searches = plan.table_log, plan.table_log.log, plan.previous, []
        assert mark
        is_ours, last = mark.log_id == log.identity.id, erasures.last_in(plan.watermark, log)
        for number in range(erasures.last_in(mark, log) + 1, last + 1):
            for subject in (
                e for e in erasures.read(log, number).subjects if mark.table in e.tables
            ):
                if subject.hash_key_id not in ("", hashing.key_id(hash_key)):
                    raise PglogicalError(
                        f"{mark.layout.target} may have rows of erasure {number}, whose record "
                        "needs an earlier key than the one in hash_conn_id. Put that key back for "
                        "one run, or drop that table to have it loaded again."
                    )
                sieve, is_open = Sieve(subject, hash_key), lives.unended(subject).lives
                renewed = (
                    set(_inserted_since(sieve, table_log, mark)) if is_ours and is_open else ()
                )
                searches.append(Search(replace(sieve, renewed=renewed), mark, is_ours))
        return cls(searches)

    def run(
        self, stored: StoredRows | None, stage: Stage, tasks: Tasks, *, spread: bool
    ) -> Outcome:
        assert stored
        readers = [each for e in self.searches for each in e.readers(stored, removing=True)]
        remove = partial(_remove, stage, addressed=stored.addressed)
        return Outcome(tasks.each(readers, remove), Counts())


def _remove(stage: Stage, task: tuple[Search, Reader], *, addressed: bool) -> Any:
    search, read = task
    names = [ADDRESS] if addressed else _identifying(search.mark.layout)
    return stage(Edit(remove=search.erased(rows).select(names)) for rows in filter(len, read()))


def _identifying(layout: Layout) -> list[str]:
    """The columns of `Edit.remove`, where rows have no address."""
    names = [field.name for field in layout.identifying.fields]
    return names + [RESCUED] * (layout.typed and not layout.key)


def _inserted_since(sieve: Sieve, table_log: TableLog, mark: Watermark) -> Iterator[str | None]:
    """The erased keys that new rows have taken. A plain mirror does not tell how old a row is."""
    start = max(sieve.subject.end, table_log.floor.end)
    while span := table_log.next_span(start, mark.position):
        for each in span.chunks:
            changes = data_files.read(table_log.log.store, each.chunk.extent)
            for _, trace in logged.in_chunk(each, span.end.epoch, sieve, changes):
                is_due = trace.at and erasures.before(start) < trace.at <= erasures.before(span.end)
                if is_due and trace.kind == "start":
                    yield trace.key
        start = span.end
