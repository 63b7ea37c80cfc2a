"""Mask one window's changes, before anything of them is stored."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from airflow_provider_pglogical.config.selection import Selection
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.masks import Mask
from airflow_provider_pglogical.log.protections import ProtectedColumn
from airflow_provider_pglogical.protocol import columnar
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.framer import FramedChunk
from airflow_provider_pglogical.protocol.messages import WITHHELD, Relation
from airflow_provider_pglogical.source import evolution
from airflow_provider_pglogical.source.entry_builder import Route
from airflow_provider_pglogical.source.protection import masking
from airflow_provider_pglogical.source.protection.masking import Masker, TableMasking


class WindowMasking:
    """The masks of one window's relations.

    `has_prepared` says that the window may commit prepared transactions that the log has masked.
    """

    def __init__(
        self, selection: Selection, dialect: Dialect, key: str | None, *, has_prepared: bool = False
    ) -> None:
        self.dialect, self._masker = dialect, Masker(dialect, key)
        self._selection, self._has_prepared = selection, has_prepared
        # Columns that messages have under a protected name, which the catalog never showed.
        self.unrecorded: list[tuple[Definition, ProtectedColumn]] = []
        self._plans: dict[tuple[Relation, int], tuple[Mask, list[int]]] = {}

    def chunk(self, chunk: FramedChunk, route: Route | None) -> FramedChunk:
        assert chunk.described
        relation, lsns = chunk.described.relation, chunk.changes["commit_lsn"]
        mask, needed = self._plan(relation, route, lsns[0].as_py())
        changes = self._masker.changes(chunk.changes, relation, mask)
        if (
            route
            and needed
            and ({*needed} & {*mask.withheld} or self._lacks(changes, relation, needed))
        ):
            reason = "some of its values could not be told from protected ones, and were not kept"
            route.table.break_leaf_at(route.oid, reason, lsns[-1].as_py())
        return chunk._replace(changes=changes)

    def prepared(
        self,
        batches: Iterable[pa.LargeBinaryArray],
        route_of: Callable[[Relation], Route | None],
        lsn: int,
    ) -> Iterator[pa.LargeBinaryArray]:
        def mask_of(relation: Relation) -> Mask:
            return self._plan(relation, route_of(relation), lsn)[0]

        return (self._masker.prepared(messages, mask_of) for messages in filter(len, batches))

    def _lacks(self, changes: pa.RecordBatch, relation: Relation, fields: Sequence[int]) -> bool:
        """Whether any of these fields was withheld when its transaction was prepared."""
        if not self._has_prepared:
            return False
        width, lsns = len(relation.attributes), changes["commit_lsn"].to_numpy()
        rows = columnar.decode(changes["message"], width, self.dialect, lsns)
        return any((e[n].kinds == WITHHELD).any() for e in (rows.old, rows.new) for n in fields)

    def _plan(self, relation: Relation, route: Route | None, lsn: int) -> tuple[Mask, list[int]]:
        """A relation's mask, and the fields that its table's sinks need, or may need."""
        if route is None:  # it may be an excluded table, or a new partition
            return masking.all_of(relation) if self._selection.protects else Mask({}, ()), []
        if route.table.definition.problem:  # which may be that it has lost its protection
            return masking.all_of(relation), []
        versions = route.table.versions_at(lsn)
        if not (
            self._selection.protects or self._has_prepared or any(map(masking.marked, versions))
        ):
            return Mask({}, ()), []
        key = relation, len(versions)
        if key not in self._plans:
            oid, table = self._table(relation, route, versions)
            newest, attnums = table.versions[-1], evolution.locate(relation, oid, table.versions)
            found = list(_only_in_message(relation, attnums or (), table))
            self.unrecorded += [(newest, column) for column in found]
            options = {column.attnum: column.option for column in found}
            table = replace(table, by_attnum={**options, **table.by_attnum})
            kept = {None, *(column.attnum for column in newest.mirrored)}
            needed = [n for n, e in enumerate(table.attnums(relation, attnums)) if e in kept]
            self._plans[key] = table.mask(relation, attnums), needed
        return self._plans[key]

    def _table(
        self, relation: Relation, route: Route, versions: list[Definition]
    ) -> tuple[int, TableMasking]:
        """The relation's OID, and what is protected of the table that it belonged to."""
        oid, now = route.oid, route.table.definition
        others = [each for each in versions if each.relation != now.relation]
        # pglogical's changes go by name, and so may be those of a table that had this name before.
        namesake = next((each for each in others if relation.id in each.places), None)
        if namesake and relation.id not in now.places:
            oid, versions, gone, all_ddl_seen = relation.id, [namesake], True, False
        else:
            versions = [each for each in versions if each.relation == now.relation]
            gone = route.table.departed_at is not None
            all_ddl_seen = route.table.before is not None and oid in now.places
        newest = versions[-1]
        by_attnum = {
            attnum: option
            for each in versions
            for attnum, option in masking.marked(each).items()
            if each is newest or attnum not in newest.by_attnum
        }
        unaltered = evolution.unaltered(versions) if all_ddl_seen else newest.key
        present = () if gone else newest.by_attnum.keys()
        by_name = masking.declared(self._selection, newest)
        return oid, TableMasking(versions, by_attnum, by_name, present, unaltered)


def _only_in_message(
    relation: Relation, attnums: Sequence[int], table: TableMasking
) -> Iterator[ProtectedColumn]:
    """The columns that are copied in clear, though this message has them under a protected name."""
    newest = table.versions[-1]
    for attnum, attribute in zip(attnums, relation.attributes, strict=False):
        option, column = table.by_name.get(attribute.name), newest.by_attnum.get(attnum)
        if option and column and attnum in table.present and column.mirrored and not column.hashed:
            yield ProtectedColumn(option, attribute.name, newest.name, attnum, column.name)
