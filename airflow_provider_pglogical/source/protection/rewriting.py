"""Mask what the log stored before a column was protected, or before releases masked at capture.

Every step can be cut short and repeated, and other tasks may read the log meanwhile.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import pyarrow as pa

from airflow_provider_pglogical.config.selection import EXCLUDE, HASH, Selection
from airflow_provider_pglogical.log import bases, data_files, hashing, masks, protections, retention
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.log.formats import Base, BasePart, Chunk, Extent
from airflow_provider_pglogical.log.indexing import StoredManifest
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.masks import Mask
from airflow_provider_pglogical.log.segment_writer import described
from airflow_provider_pglogical.protocol.messages import Relation
from airflow_provider_pglogical.source import evolution
from airflow_provider_pglogical.source.protection import masking
from airflow_provider_pglogical.source.protection.masking import Masker, TableMasking
from airflow_provider_pglogical.threads import side_by_side

logger = logging.getLogger(__name__)


class Rewriting:
    """One pass over the log, as of its head. Only one may run at a time, and no merge."""

    def __init__(self, log: Log, selection: Selection, hash_key: str | None) -> None:
        self._log, self._selection, self._key = log, selection, hash_key
        self._record, self._head = protections.read(log), log.head()
        self._live = {table.relation: table for table in self._head.definitions.values()}
        self._files: set[str] = set()

    def run(self) -> None:
        changed_at = self._record.changed_at
        if not 0 < changed_at <= self._head.number:
            return
        # A snapshot or a rebase that began before a protection may publish its base at any time.
        if [base for base in bases.current(self._log) if self._base(base)]:
            bases.update_index(self._log)
        if protections.masked_at(self._log) < changed_at:
            for segment in self._log.all_stored():
                if segment.number <= self._head.number:
                    self._segment(segment)
            # Of bases that a newer one has replaced, and of what a merge that died has copied.
            retention.sweep(self._log, lambda attempt: attempt.merges)
            self._log.rewrite_definitions(self._definition)
            protections.record_masked(self._log, changed_at)
        if self._files:
            logger.warning(
                "The log had columns in clear that are now hashed or excluded, so %d of its files "
                "have been rewritten. A versioned bucket or a backup still has the old ones.",
                len(self._files),
            )

    def _masking(self, table: Definition) -> TableMasking:
        """What is protected now of a table that once had this definition.

        Of a present column, only what a capture has seen counts. That one notices if the protection
        ends again, and asks for a new base.
        """
        live, by_name = self._live.get(table.relation), masking.declared(self._selection, table)
        relations = self._record.pipeline.relations
        if table.generation == self._record.generation:
            known = relations.get(str(table.oid))
            by_attnum = {column.attnum: column.option for column in known.columns} if known else {}
        else:
            namesakes = (each for each in relations.values() if each.name == table.name)
            by_name |= {c.present_name: c.option for each in namesakes for c in each.columns}
            by_attnum = {}
        present = live.by_attnum.keys() if live else set()
        if live:
            marks = masking.marked(live)
            by_attnum = {n: e for n, e in by_attnum.items() if n in marks or n not in present}
            by_attnum |= {} if live.misfit or live.problem else marks  # or some are guesses
        return TableMasking([table], by_attnum, by_name, present, table.key)

    def _options(self, table: Definition) -> dict[int, str]:
        wanted = self._masking(table)
        named = {
            column.attnum: wanted.option(column.attnum, column.name) for column in table.columns
        }
        return {**wanted.by_attnum, **{attnum: e for attnum, e in named.items() if e}}

    def _segment(self, segment: StoredManifest) -> None:
        if segment.agreement is None:
            return
        by_file: dict[str, dict[Extent, data_files.Change]] = defaultdict(dict)
        for extent, change in self._changes(segment, Masker(segment.agreement.dialect, self._key)):
            by_file[extent.file][extent] = change
        for file, changes in by_file.items():
            if data_files.rewrite(self._log.store, changes):
                self._files.add(file)
                if segment.number < self._log.floor():  # it was pruned meanwhile
                    self._log.store.delete([file])

    def _changes(
        self, segment: StoredManifest, masker: Masker
    ) -> Iterator[tuple[Extent, data_files.Change]]:
        for changes in segment.changes.values():
            table = self._log.definition(segment, changes.definition)
            wanted, done = self._masking(table), masking.marked(table) if segment.masked else {}
            lacking = self._options(table).keys() - done.keys()
            for chunk in changes.chunks if wanted.by_attnum or wanted.by_name else ():
                sent = set(chunk.attnums or ())
                if not sent or sent & lacking or sent - table.by_attnum.keys():
                    yield chunk.extent, partial(self._chunk, masker, wanted, chunk)
        for extent in (extent for each in segment.prepared for extent in each.extents):
            yield extent, partial(self._prepared, masker, segment)

    def _chunk(
        self, masker: Masker, wanted: TableMasking, chunk: Chunk, changes: pa.RecordBatch
    ) -> pa.RecordBatch:
        sent = described(changes, masker.dialect)
        assert sent
        return masker.changes(changes, sent.relation, wanted.mask(sent.relation, chunk.attnums))

    def _prepared(
        self, masker: Masker, segment: StoredManifest, batch: pa.RecordBatch
    ) -> pa.RecordBatch:
        tables = self._log.whole(segment).definitions.values()

        def mask_of(relation: Relation) -> Mask:
            if table := next((each for each in tables if relation.place in each.places), None):
                attnums = evolution.locate(relation, relation.id, [table])
                return self._masking(table).mask(relation, attnums)
            return masking.all_of(relation)

        sent = batch["message"]
        messages = masker.prepared(sent, mask_of)
        return batch if messages is sent else pa.record_batch({"message": messages})

    def _base(self, base: Base) -> bool:
        """Whether its document has been replaced."""
        options = self._options(base.definition)
        key = base.definition.key[:1]

        def masked(part: BasePart) -> BasePart:
            if part.clear is not None and options.keys().isdisjoint(part.clear):
                return part
            if data_files.rewrite(self._log.store, {part.extent: partial(self._part, options)}):
                self._files.add(part.extent.file)
            clear = part.clear or range(1, base.definition.last_attnum + 1)
            part = replace(part, clear=tuple(attnum for attnum in clear if attnum not in options))
            return part if options.keys().isdisjoint(key) else replace(part, low=None, high=None)

        if not options:
            return False
        parts = tuple(side_by_side(masked, base.parts, at_once=4))
        new = replace(base, definition=self._definition(base.definition), parts=parts)
        if new != base:
            bases.amend(self._log, new)
        return new != base

    def _part(self, options: Mapping[int, str], rows: pa.RecordBatch) -> pa.RecordBatch:
        hashed, withheld = ([n for n in options if options[n] == e] for e in (HASH, EXCLUDE))
        return masks.masked_part(rows, hashed, withheld, self._key)

    def _definition(self, table: Definition) -> Definition:
        """A column's default is the value of all rows that are older than the column."""
        if all(column.missing is None or column.hashed for column in table.columns):
            return table
        options = self._options(table)

        def masked(column: Column) -> Column:
            if column.missing is None or column.hashed or column.attnum not in options:
                return column
            if options[column.attnum] == EXCLUDE:
                return replace(column, missing=None)
            return replace(column, missing=hashing.digest(column.missing, self._key), hashed=True)

        return replace(table, columns=tuple(map(masked, table.columns)))
