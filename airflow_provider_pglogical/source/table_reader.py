"""Define the selected tables: their columns, their key, and whatever rules them out."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from airflow_provider_pglogical.decoding import hashing
from airflow_provider_pglogical.log import protections
from airflow_provider_pglogical.log.formats import TakenOut
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.protections import Protections
from airflow_provider_pglogical.pipeline import PgOutput, Pipeline
from airflow_provider_pglogical.postgres.connection import Connection, major, one_snapshot, scalar
from airflow_provider_pglogical.protocol.window import Visibility
from airflow_provider_pglogical.schema.definition import Column, Definition, Leaf
from airflow_provider_pglogical.selection import EXCLUDE, HASH, Selection, Table
from airflow_provider_pglogical.source import generated_columns, taken_out
from airflow_provider_pglogical.source.catalog import (
    Catalog,
    CatalogColumn,
    Class,
    Index,
    find_tables,
)
from airflow_provider_pglogical.source.protection import guard
from airflow_provider_pglogical.source.protection.guard import Protection
from airflow_provider_pglogical.source.publishing import row_filters
from airflow_provider_pglogical.source.publishing.publication import Publication
from airflow_provider_pglogical.source.publishing.publisher import (
    Cover,
    Coverage,
    Publisher,
    Wanted,
)
from airflow_provider_pglogical.source.publishing.replication_set import ReplicationSet

_PUBLISH_GENERATED = "Run ALTER PUBLICATION ... SET (publish_generated_columns = stored)"


class Tables(NamedTuple):
    """The selected tables, as one snapshot of the catalog shows them."""

    wanted: list[Wanted]
    refused: dict[str, str]
    visibility: Visibility
    warnings: list[str]
    selection: Selection  # the pipeline's, with the tables that are `still_followed`
    protections: Protections  # for capture to record
    taken_out: dict[str, TakenOut]
    still_followed: dict[str, Definition]  # of those

    @property
    def definitions(self) -> dict[str, Definition]:
        return {each.definition.name: each.definition for each in self.wanted}


def publisher(connection: Connection, pipeline: Pipeline, log: Log) -> Publisher:
    if isinstance(pipeline.plugin, PgOutput):
        return Publication(connection, pipeline, pipeline.plugin.publications, log)
    return ReplicationSet(connection, pipeline, pipeline.plugin.replication_sets, log)


def published(
    connection: Connection,
    pipeline: Pipeline,
    log: Log,
    hash_key: str | None = None,
    *,
    replayed: bool = False,
) -> Tables:
    """The tables as the server sends them now."""
    with one_snapshot(connection):
        cover = publisher(connection, pipeline, log).cover()
        return read(connection, pipeline, log, cover, hash_key, replayed=replayed)


def read(
    connection: Connection,
    pipeline: Pipeline,
    log: Log,
    cover: Cover,
    hash_key: str | None = None,
    *,
    replayed: bool = False,
    moved: bool = False,
) -> Tables:
    """Call this within `one_snapshot`. Definitions that are to be stored need the `hash_key`.

    `replayed` says that the catalog's changes since the last capture may have come from the replay
    of WAL, and `moved` that the connection leads to another server or database than that one's.
    """
    head = log.find_head()
    out = taken_out.find(pipeline, log, head) if head else {}
    earlier = taken_out.last_definitions(head) if head else {}
    selection = taken_out.with_followed(pipeline.selection, earlier, out)
    generation = (head.generation if head else 0) + moved
    roots, refused = find_tables(connection, selection)
    catalog = Catalog(connection, roots.values())
    protected, record = guard.protect(
        connection, selection, pipeline.sinks, catalog, earlier, protections.read(log), generation
    )
    by_oid = {e.oid: e for e in earlier.values() if e.generation == generation}  # names can change
    wanted, warnings, followed = [], [], {}
    for name, oid in roots.items():
        root = catalog.classes[oid]
        options = selection.options_of(name, catalog.inherits_from(root))
        leaves = {
            c: cover(catalog.ancestry(c), options) for c in catalog.trees[oid] if c.kind != "p"
        }
        table = _Table(
            catalog,
            root,
            leaves,
            protected[oid],
            major(connection),
            by_oid.get(oid),
            options,
            selection.generated_columns,
            replayed,
            generation,
            hash_key,
        )
        if name not in out:
            wanted.append(table.wanted())
            warnings += [f"{name}: {e}" for e in (*protected[oid].warnings, *table.warnings())]
        elif not (definition := table.wanted().definition).problem:
            followed[name] = definition
    return Tables(
        wanted,
        {name: why for name, why in refused.items() if name not in out},
        Visibility.parse(scalar(connection, "SELECT pg_current_snapshot()::text")),
        warnings,
        selection,
        record,
        {name: replace(each, followed=name in followed) for name, each in out.items()},
        followed,
    )


@dataclass
class _Table:
    """One table's catalog rows, from which its definition is worked out."""

    catalog: Catalog
    root: Class
    leaves: dict[Class, Coverage]
    protection: Protection
    major: int
    before: Definition | None  # as of the last capture
    options: Table
    copies_generated: bool
    replayed: bool
    generation: int
    hash_key: str | None = field(repr=False)

    def __post_init__(self) -> None:
        # While some partitions are published, the others only wait, and are copied once they are.
        waiting = {leaf: each for leaf, each in self.leaves.items() if each.unpublished}
        self._unpublished = waiting if len(waiting) < len(self.leaves) else {}

    def wanted(self) -> Wanted:
        coverage = next(iter(self._published().values()), Coverage())
        columns = {
            a.name: self._column(a) for a in self._attributes(self.root) if _sent(a, coverage)
        }
        append_only = self.options.append_only
        mirrored = {column.attnum for column in columns.values() if column.mirrored}
        key = None if append_only else self._key(mirrored)
        full = any(leaf.identity == "f" for leaf in self.leaves)
        definition = Definition(
            name=str(self.root.name),
            oid=self.root.oid,
            columns=tuple(columns.values()),
            last_attnum=self.root.last_attnum,
            key=tuple(key.attnums) if key else (),
            key_version=str(key.oid) if key and full else "",
            leaves=tuple(self._leaf(leaf, columns) for leaf in self.leaves),
            via_root=coverage.via_root,
            excluded=self.protection.excluded,
            misfit=next(filter(None, self._misfits(coverage)), None),
            key_objects=tuple(filter(None, [key.oid, key.constraint])) if key else (),
            column_list=coverage.columns is not None,
            comment=self.catalog.comments.get((self.root.oid, 0)),
            append_only=append_only,
            ancestors=self.catalog.inherits_from(self.root),
            hash_key_id=hashing.key_id(self.hash_key) * any(c.hashed for c in columns.values()),
            sink_misfits=self.protection.sink_misfits,
            generation=self.generation,
        )
        definition = replace(definition, problem=self._first_problem(definition))
        identities = {str(leaf.name): self._identity(leaf) for leaf in self.leaves}
        wanted = Wanted(definition, None, self.options.where, identities)
        excludes = any(definition.excluded.values())
        if (full and not append_only) or self.root.kind == "p" or not excludes:
            return wanted  # a column list would break its updates, or be refused
        names = {column.name for column in definition.mirrored}
        if coverage.lists_identity or not append_only:
            names |= self._identity(self.root)
        return wanted._replace(columns=frozenset(names))

    def warnings(self) -> Iterator[str]:
        for leaf, coverage in self.leaves.items() if self.options.append_only else ():
            if coverage.sends_edits and not self._identity(leaf):
                yield (
                    f"{leaf.name} has no replica identity and is in a publication that sends "
                    "updates or deletes, so the application's UPDATE and DELETE fail on it. If it "
                    "needs those, have it published only with publish = 'insert, truncate'."
                )
                return

    def _misfits(self, coverage: Coverage) -> Iterator[str | None]:
        yield self.protection.misfit
        yield from (each.misfit for each in self.leaves.values())
        for leaf, each in () if self.options.append_only else self.leaves.items():
            if each.filter_columns:
                yield row_filters.breaks_writes(
                    str(leaf.name), each.filter_columns, self._identity(leaf)
                )
        stored = [
            a
            for a in self._attributes(self.root)
            if a.generated == "s" and not self._is_excluded(a)
        ]
        if self.copies_generated and stored and self.leaves:
            if self.major < generated_columns.SINCE:
                yield generated_columns.too_old(self.major)
            elif not coverage.generated:
                yield (
                    f"generated_columns is on, but column {stored[0].name!r} is not published. "
                    f"{_PUBLISH_GENERATED}, or put the column in exclude_columns."
                )
        yield self._waits_for()

    def _published(self) -> dict[Class, Coverage]:
        return {leaf: each for leaf, each in self.leaves.items() if leaf not in self._unpublished}

    def _waits_for(self) -> str | None:
        problems = dict.fromkeys(each.problem or "" for each in self._unpublished.values())
        return " ".join(problems) or None

    def _attributes(self, member: Class) -> list[CatalogColumn]:
        return self.catalog.attributes[member.oid]

    def _is_excluded(self, attribute: CatalogColumn) -> bool:
        return self.protection.options.get(attribute.name) == EXCLUDE

    def _column(self, attribute: CatalogColumn) -> Column:
        info = self.catalog.type_info(attribute.type_oid, attribute.typmod)
        with_generated = self.copies_generated and self.major >= generated_columns.SINCE
        mirrored = (with_generated or not attribute.generated) and not self._is_excluded(attribute)
        hashed = mirrored and self.protection.options.get(attribute.name) == HASH
        missing, varies = self._missing(attribute, hashed) if mirrored else (None, False)
        return Column(
            attribute.attnum,
            attribute.name,
            attribute.type_oid,
            attribute.type_sql,
            info.base_oid,
            info.typmod,
            info.is_array,
            attribute.version,
            info.versions,
            info.labels,
            missing,
            mirrored,
            self.catalog.comments.get((self.root.oid, attribute.attnum)),
            varies,
            hashed,
        )

    def _missing(self, attribute: CatalogColumn, hashed: bool) -> tuple[str | None, bool]:
        """A column's value in rows that are older than it, and whether the partitions disagree.

        Partitions come and go with values of their own, but that of the table's rows stays.
        """

        def stored(text: str | None) -> str | None:
            return self.hash_key and hashing.digest(text, self.hash_key) if hashed else text

        leaves, known = list(self.leaves), self._known_leaves
        if self.before and self.root.kind == "p":
            was = self.before.by_attnum.get(attribute.attnum)
            if was and was.mirrored and was.type_oid == attribute.type_oid:
                if not was.hashed:
                    return stored(was.missing), was.missing_varies
                if hashed and self.before.hash_key_id == hashing.key_id(self.hash_key):
                    return was.missing, was.missing_varies
            leaves = [e for e in leaves if (e.oid, e.attachment) in known or self._born_attached(e)]
        # A leaf that is new, or was rewritten, may have no row that is older than the column.
        old_files = {(each.oid, each.filenode) for each in known.values()}
        values = {
            a.missing
            for leaf in leaves
            for a in self._attributes(leaf)
            if a.name == attribute.name
            and (a.missing is not None or (leaf.oid, leaf.filenode) in old_files)
        }
        return (None, True) if len(values) > 1 else (stored(next(iter(values), None)), False)

    @cached_property
    def _known_leaves(self) -> dict[tuple[int, str], Leaf]:
        return {(e.oid, e.attachment): e for e in self.before.leaves} if self.before else {}

    def _born_attached(self, leaf: Class) -> bool:
        if known := self._known_leaves.get((leaf.oid, leaf.attachment)):
            return known.born_attached
        # WAL has no command IDs, and only those tell PARTITION OF from a table that one
        # transaction made, filled and attached.
        if self.replayed:
            return False
        partitions = self.catalog.ancestry(leaf)[:-1]
        return bool(partitions) and all(
            any(a.original for a in self._attributes(each)) for each in partitions
        )

    def _leaf(self, leaf: Class, columns: dict[str, Column]) -> Leaf:
        return Leaf(
            leaf.oid,
            str(leaf.name),
            leaf.filenode,
            tuple(columns[a.name].attnum for a in self._attributes(leaf) if a.name in columns),
            leaf.attachment,
            self._born_attached(leaf),
            self.leaves[leaf].version,
            self.leaves[leaf].row_filter,
            leaf.toast_oid,
            self.leaves[leaf].listed,
            leaf.version,
            leaf.truncated,
            self.leaves[leaf].membership,
            self.leaves[leaf].sends_truncations,
        )

    def _names(self, member: Class, index: Index) -> set[str]:
        return {a.name for a in self._attributes(member) if a.attnum in index.attnums}

    def _identity(self, leaf: Class) -> set[str]:
        """The columns by which the server names the row of an update or a delete."""
        if leaf.identity == "f":
            return {attribute.name for attribute in self._attributes(leaf)}
        for index in self.catalog.indexes[leaf.oid]:
            if {"d": index.is_primary, "i": index.is_identity}.get(leaf.identity):
                return self._names(leaf, index)
        return set()

    def _key(self, mirrored: set[int]) -> Index | None:
        """A unique index of the whole table, whose columns every leaf sends with old rows."""
        usable = mirrored & {a.attnum for a in self._attributes(self.root) if a.not_null}
        earlier = list(self.before.key) if self.before else None
        # Where several would do, as under FULL, the choice stays as it was.
        for index in sorted(
            self.catalog.indexes[self.root.oid], key=lambda i: i.attnums != earlier
        ):
            names = self._names(self.root, index)
            if usable >= set(index.attnums) and all(
                names <= self._identity(e) for e in self.leaves
            ):
                return index
        return None

    def _first_problem(self, definition: Definition) -> str | None:
        problem = self.protection.problem or next(self._problems(definition), None)
        if problem and not self.options.pattern.matches(self.root.name):
            return (
                f"It is selected because it inherits from {next(iter(definition.ancestors))}, and "
                f"exclude_tables would leave it out. {problem}"
            )
        return problem

    def _problems(self, definition: Definition) -> Iterator[str]:
        if self.catalog.is_hypertable(self.root):
            yield (
                "It is a TimescaleDB hypertable, whose rows lie in chunks that the pipeline cannot "
                "follow. Leave it out with exclude_tables."
            )
        for leaf, coverage in self.leaves.items():
            yield from self._leaf_problems(leaf, coverage, definition)
        if len({(each.columns, each.via_root) for each in self._published().values()}) > 1:
            yield "Its partitions are published in different ways. Publish them alike."
        if not definition.mirrored:
            yield "It has no column to mirror. Leave it out with exclude_tables."

    def _leaf_problems(
        self, leaf: Class, coverage: Coverage, definition: Definition
    ) -> Iterator[str]:
        make_full = f"ALTER TABLE {leaf.name.sql} REPLICA IDENTITY FULL;"
        edited = not self.options.append_only
        identity = self._identity(leaf) if edited else set()
        unpublished = [
            a for a in self._attributes(leaf) if a.name in identity and not _sent(a, coverage)
        ]
        if leaf.kind == "f" or not leaf.logged:
            yield (
                f"{leaf.name} is unlogged or foreign, so its changes are not in the WAL. "
                "Make it a logged table, or leave it out with exclude_tables."
            )
        if edited and not identity:
            yield (
                f"{leaf.name} has no replica identity, so the application's UPDATE and DELETE "
                f"fail while it is published. To copy only its inserts, use "
                "Table(append_only=True). Or else add a primary key that is not deferrable, "
                f"or run: {make_full}"
            )
        if unpublished and (self.major >= 18 or coverage.columns):
            column = unpublished[0]
            yield (
                f"The replica identity of {leaf.name} has column {column.name!r}, which is not "
                "published, so the application's UPDATE and DELETE fail while the table is. "
                f"{_PUBLISH_GENERATED if column.generated == 's' else 'Publish that column'}, "
                "or use a primary key without it as the identity."
            )
        if coverage.problem and leaf not in self._unpublished:
            yield coverage.problem
        if edited and not definition.key and leaf.identity != "f":
            yield (
                f"The replica identity of {leaf.name} holds no key of the whole table that is free "
                "of generated and excluded columns, and of NULL. Add such a primary key, or run: "
                f"{make_full}"
            )


def _sent(attribute: CatalogColumn, coverage: Coverage) -> bool:
    listed = coverage.columns is None or attribute.name in coverage.columns
    return listed and (
        not attribute.generated or (attribute.generated == "s" and coverage.generated)
    )
