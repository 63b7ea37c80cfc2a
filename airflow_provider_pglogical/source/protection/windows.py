"""Mask one window's changes, before anything of them is stored."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from airflow_provider_pglogical.config.selection import Selection
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.masks import Mask
from airflow_provider_pglogical.log.protections import ProtectedColumn
from airflow_provider_pglogical.protocol import columnar
from airflow_provider_pglogical.protocol.framer import Piece
from airflow_provider_pglogical.protocol.messages import WITHHELD, Relation
from airflow_provider_pglogical.source import evolution
from airflow_provider_pglogical.source.manifest_builder import ManifestBuilder, Origin
from airflow_provider_pglogical.source.protection import masking
from airflow_provider_pglogical.source.protection.masking import Masker, TableMasking


class _Planned(NamedTuple):
    mask: Mask
    wanted: list[int]  # the fields that the table's sinks need, or may need


class WindowMasking:
    """The masks of one window's relations. `builder` says whose each is, and hears of losses."""

    def __init__(
        self, builder: ManifestBuilder, selection: Selection, masker: Masker, *, replays: bool
    ) -> None:
        """`replays` says that the window may have prepared transactions that the log has masked."""
        self._builder, self._selection, self._masker = builder, selection, masker
        self._replays = replays
        # Columns that messages have under a protected name, which the catalog never showed.
        self.unseen: list[tuple[Definition, ProtectedColumn]] = []
        self._planned: dict[tuple[Relation, int], _Planned] = {}

    def piece(self, piece: Piece) -> Piece:
        lsns = piece.changes["commit_lsn"]
        relation = piece.described.relation if piece.described else None
        if not (relation and (origin := self._builder.origin(relation, lsns[0].as_py()))):
            return piece
        mask, wanted = self._plan(relation, origin)
        changes = self._masker.changes(piece.changes, relation, mask)
        if set(wanted).intersection(mask.withheld) or self._lacks(changes, relation, wanted):
            reason = "some of its values could not be told from protected ones, and were not kept"
            self._builder.note_unusable(relation, reason, lsns[-1].as_py())
        return piece._replace(changes=changes)

    def prepared(
        self, batches: Iterable[pa.LargeBinaryArray], lsn: int
    ) -> Iterator[pa.LargeBinaryArray]:
        """A relation that is not followed may be an excluded table, or a new partition."""

        def mask_of(relation: Relation) -> Mask:
            if origin := self._builder.origin(relation, lsn):
                return self._plan(relation, origin).mask
            return masking.all_of(relation) if self._selection.protects else Mask({}, ())

        return (self._masker.prepared(messages, mask_of) for messages in filter(len, batches))

    def _lacks(self, changes: pa.RecordBatch, relation: Relation, wanted: Sequence[int]) -> bool:
        if not self._replays:
            return False
        width, lsns = len(relation.attributes), changes["commit_lsn"].to_numpy()
        rows = columnar.decode(changes["message"], width, self._masker.dialect, lsns)
        return any(
            (e[index].kinds == WITHHELD).any() for e in (rows.old, rows.new) for index in wanted
        )

    def _plan(self, relation: Relation, origin: Origin) -> _Planned:
        key = relation, len(origin.versions)
        if key not in self._planned:
            table, newest = self._table(origin), origin.versions[-1]
            attnums = evolution.locate(relation, origin.leaf, origin.versions)
            unseen = [] if origin.departed else list(_unseen(relation, attnums or (), table))
            self.unseen += [(newest, column) for column in unseen]
            table = replace(
                table, by_attnum={c.attnum: c.option for c in unseen} | {**table.by_attnum}
            )
            mirrored = {column.attnum for column in newest.mirrored}
            wanted = [
                index
                for index, attribute in enumerate(relation.attributes)
                if (attnum := attnums[index] if attnums else table.steady.get(attribute.name))
                in mirrored
                or attnum is None
            ]
            self._planned[key] = _Planned(table.mask(relation, attnums), wanted)
        return self._planned[key]

    def _table(self, origin: Origin) -> TableMasking:
        versions, newest = origin.versions, origin.versions[-1]
        settled = () if origin.departed else newest.by_attnum.keys()
        by_attnum = {
            attnum: option
            for each in versions
            for attnum, option in masking.marked(each).items()
            if each is newest or attnum not in newest.by_attnum
        }
        steady = {
            column.name: column.attnum
            for column in newest.columns
            if all(
                column.attnum in each.by_attnum
                and each.by_attnum[column.attnum].version == column.version
                for each in versions
            )
        }
        by_name = masking.declared(self._selection, newest)
        steady = steady if origin.all_ddl_seen else masking.by_key_alone(newest)
        return TableMasking(versions, by_attnum, by_name, settled, steady)


def _unseen(
    relation: Relation, attnums: Sequence[int], table: TableMasking
) -> Iterator[ProtectedColumn]:
    newest = table.versions[-1]
    for attnum, attribute in zip(attnums, relation.attributes, strict=False):
        option, column = table.by_name.get(attribute.name), newest.by_attnum.get(attnum)
        if option and column and column.mirrored and not column.hashed:
            yield ProtectedColumn(option, attribute.name, newest.name, attnum, column.name)
