"""Which fields of a relation's messages hold protected columns."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import EXCLUDE, HASH, Selection
from airflow_provider_pglogical.errors import ProtocolError
from airflow_provider_pglogical.log import masks
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.log.masks import Mask
from airflow_provider_pglogical.protocol import arrays, oids
from airflow_provider_pglogical.protocol.binary import PRINTERS
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.messages import Attribute, Relation


def marked(table: Definition) -> dict[int, str]:
    """The option of each protected column, by attnum.

    A generated column that is left out counts too, as it may be computed from a protected one.
    """
    options = {column.attnum: HASH for column in table.columns if column.hashed}
    options |= dict.fromkeys(filter(None, table.excluded.values()), EXCLUDE)
    unwanted = (column.attnum for column in table.columns if not column.mirrored)
    return options | dict.fromkeys(unwanted, EXCLUDE) if options else {}


def declared(selection: Selection, table: Definition) -> dict[str, str]:
    """The option of each name that the table's entries protect."""
    protections = selection.protections(TableName.parse(table.name), table.ancestors)
    return {name: option for name, (option, _) in protections.items()}


@dataclass(frozen=True)
class TableMasking:
    """One table's protected columns, for messages that were sent at some time."""

    versions: Sequence[Definition]  # around that time, oldest first
    by_attnum: Mapping[int, str]
    by_name: Mapping[str, str]
    present: Collection[int]  # the columns that the table still has; for them `by_attnum` is final
    unaltered: Collection[int]  # those that are known to have had their newest names at that time

    def attnums(self, relation: Relation, located: Sequence[int] | None) -> Sequence[int | None]:
        """Each field's column. If `evolution.locate` could not tell, only some are known."""
        by_name = {self.versions[-1].by_attnum[attnum].name: attnum for attnum in self.unaltered}
        return located or [by_name.get(attribute.name) for attribute in relation.attributes]

    def mask(self, relation: Relation, attnums: Sequence[int] | None) -> Mask:
        names = [attribute.name for attribute in relation.attributes]
        known = self.attnums(relation, attnums)
        sent = {attnum for attnum in self.by_attnum if self._columns(attnum)}
        # Where a protected column cannot be pointed to, any unknown field may be that one.
        unknown = None if attnums or sent <= set(known) else EXCLUDE
        options = [
            self.option(attnum, name) or (unknown if attnum is None else None)
            for attnum, name in zip(known, names, strict=True)
        ]
        hashed = {
            index: self._typed(known[index], relation.attributes[index])
            for index, option in enumerate(options)
            if option == HASH
        }
        return Mask(hashed, {index for index, option in enumerate(options) if option == EXCLUDE})

    def option(self, attnum: int | None, name: str) -> str | None:
        if attnum in self.by_attnum or attnum in self.present:
            return self.by_attnum.get(attnum or 0)
        later = (column.name for column in self._columns(attnum))
        return next(filter(None, map(self.by_name.get, (name, *later))), None)

    def _columns(self, attnum: int | None) -> list[Column]:
        return [e.by_attnum[attnum] for e in reversed(self.versions) if attnum in e.by_attnum]

    def _typed(self, attnum: int | None, attribute: Attribute) -> Column:
        column = next(iter(self._columns(attnum)), Column(0, "", 0, "", oids.BYTEA, -1))
        sent = attribute.type_oid
        return replace(column, base_oid=sent) if sent and sent in PRINTERS else column


def all_of(relation: Relation) -> Mask:
    return Mask({}, range(len(relation.attributes)))


@dataclass
class Masker:
    """Masks the messages of one plugin, with one key."""

    dialect: Dialect
    key: str | None = dataclasses.field(repr=False)
    _relations: dict[int, Relation] = dataclasses.field(default_factory=dict)

    def changes(self, changes: pa.RecordBatch, relation: Relation, mask: Mask) -> pa.RecordBatch:
        """A chunk's changes, masked. It is `changes` itself if nothing was to be masked."""
        index, sent = changes.schema.get_field_index("message"), changes["message"]
        messages = self._rows(sent, relation, mask)
        return changes if messages is sent else changes.set_column(index, "message", messages)

    def prepared(
        self, messages: pa.LargeBinaryArray, mask_of: Callable[[Relation], Mask]
    ) -> pa.LargeBinaryArray:
        """A prepared transaction's next messages, which have their Relation messages among them."""
        kinds, (data, bounds) = arrays.first_bytes(messages), arrays.buffers(messages)
        ids = np.where(arrays.among(kinds, b"IUD"), arrays.gather(data, bounds[:-1] + 1, 4), -1)
        starts = sorted({0, *np.flatnonzero(kinds == ord("R")).tolist()})
        runs = []
        for start, stop in zip(starts, [*starts[1:], len(messages)], strict=True):
            run = messages[start:stop]
            if kinds[start] == ord("R"):
                described = self.dialect.parse(run[0].as_py())
                assert isinstance(described, Relation)
                self._relations[described.id] = described
            for oid in np.unique(ids[start:stop]).tolist():
                if (relation := self._relations.get(oid)) and (mask := mask_of(relation)):
                    own = pa.array(ids[start:stop] == oid)
                    run = pc.replace_with_mask(
                        run, own, self._rows(run.filter(own), relation, mask)
                    )
            runs.append(run)
        masked = pa.concat_arrays(runs)
        return messages if masked.equals(messages) else masked

    def _rows(
        self, messages: pa.LargeBinaryArray, relation: Relation, mask: Mask
    ) -> pa.LargeBinaryArray:
        if not mask:
            return messages
        width = len(relation.attributes)
        try:
            return masks.masked_messages(messages, width, mask, self.dialect, self.key)
        except ProtocolError:  # a binary value of a type that the column no longer has
            unread = Mask({}, {*mask.hashed, *mask.withheld})
            return masks.masked_messages(messages, width, unread, self.dialect, self.key)
