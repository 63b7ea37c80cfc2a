"""Define the selected tables: their columns, their key, and whatever rules them out."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from airflow_provider_pglogical.config.pipeline import PgOutput, Pipeline
from airflow_provider_pglogical.config.selection import EXCLUDE, HASH, Selection, Table
from airflow_provider_pglogical.log import hashing, protections
from airflow_provider_pglogical.log.definition import Column, Definition, Leaf
from airflow_provider_pglogical.log.formats import TakenOut
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.protections import Protections
from airflow_provider_pglogical.postgres.connection import Connection, major, one_snapshot, scalar
from airflow_provider_pglogical.protocol import oids
from airflow_provider_pglogical.protocol.window import Visibility
from airflow_provider_pglogical.source import generated_columns, replica_identity, taken_out
from airflow_provider_pglogical.source.advice import Problem, joined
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
from airflow_provider_pglogical.source.replica_identity import PUBLISH_GENERATED, LeafIdentity


class Tables(NamedTuple):
    """The selected tables, as one snapshot of the catalog shows them."""

    wanted: list[Wanted]
    refused: dict[str, str]
    visibility: Visibility
    warnings: list[str]
    selection: Selection  # the pipeline's, with the tables that are `still_followed`
    protections: Protections  # for capture to record
    taken_out: dict[str, TakenOut]
    still_wanted: list[Wanted]  # of those

    @property
    def still_followed(self) -> dict[str, Definition]:
        return {each.definition.name: each.definition for each in self.still_wanted}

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
        connection,
        selection,
        pipeline.sinks,
        catalog,
        earlier,
        protections.read(log),
        generation,
        out,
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
        elif not (still_wanted := table.wanted()).definition.problem:
            followed[name] = still_wanted
    return Tables(
        wanted,
        {name: why for name, why in refused.items() if name not in out},
        Visibility.parse(scalar(connection, "SELECT pg_current_snapshot()::text")),
        warnings,
        selection,
        record,
        {name: replace(each, followed=name in followed) for name, each in out.items()},
        list(followed.values()),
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
            unique_columns=self._unique_columns(mirrored) if append_only else (),
            ancestors=self.catalog.inherits_from(self.root),
            hash_key_id=hashing.key_id(self.hash_key) * any(c.hashed for c in columns.values()),
            sink_misfits=self.protection.sink_misfits,
            generation=self.generation,
        )
        problem = self._first_problem(definition)
        definition = replace(definition, problem=problem.text if problem else None)
        identities = {str(leaf.name): self._identity(leaf) for leaf in self.leaves}
        wanted = Wanted(definition, None, self.options.where, identities, problem)
        excludes = any(definition.excluded.values())
        if (full and not append_only) or self.root.kind == "p" or not excludes:
            return wanted  # a column list would break its updates, or be refused
        names = {column.name for column in definition.mirrored}
        if coverage.lists_identity or not append_only:
            names |= self._identity(self.root)
        return wanted._replace(columns=frozenset(names))

    def warnings(self) -> Iterator[str]:
        published = self.leaves.items() if self.options.append_only else ()
        if names := [
            str(e.name) for e, how in published if how.sends_edits and not self._identity(e)
        ]:
            yield (
                f"{' and '.join(names)} {'each ' * bool(names[1:])}has no replica identity and is "
                "in a publication that sends updates or deletes, so the application's UPDATE and "
                "DELETE fail on it. If it needs those, have it published only with "
                "publish = 'insert, truncate'."
            )

    def _misfits(self, coverage: Coverage) -> Iterator[str | None]:
        yield self.protection.misfit
        yield from (each.misfit for each in self.leaves.values())
        filtered = {leaf: e.filter_columns for leaf, e in self.leaves.items() if e.filter_columns}
        if not self.options.append_only:
            yield row_filters.breaks_writes(
                {str(leaf.name): used - self._identity(leaf) for leaf, used in filtered.items()}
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
                    f"{PUBLISH_GENERATED}, or put the column in exclude_columns."
                )
        yield self._waits_for()

    def _published(self) -> dict[Class, Coverage]:
        return {leaf: each for leaf, each in self.leaves.items() if leaf not in self._unpublished}

    def _waits_for(self) -> str | None:
        problem = joined(each.problem for each in self._unpublished.values() if each.problem)
        return problem.text if problem else None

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
            currency=self.catalog.currency if info.base_oid == oids.MONEY else None,
            shape=self.catalog.shape(attribute),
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

    def _unique_columns(self, mirrored: set[int]) -> tuple[int, ...]:
        usable = mirrored & {a.attnum for a in self._attributes(self.root) if a.not_null}
        keys = (tuple(index.attnums) for index in self.catalog.indexes[self.root.oid])
        return next((key for key in keys if usable.issuperset(key)), ())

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

    def _first_problem(self, definition: Definition) -> Problem | None:
        problem = next(filter(None, self._problems(definition)), None)
        if problem and not self.options.pattern.matches(self.root.name):
            return problem._replace(
                text=f"It is selected because it inherits from {next(iter(definition.ancestors))}, "
                f"and exclude_tables would leave it out. {problem.text}"
            )
        return problem

    def _problems(self, definition: Definition) -> Iterator[Problem | None]:
        """Advice to publish it comes after all that would then break the application's writes."""
        if self.protection.problem:
            yield Problem(self.protection.problem)
        if self.catalog.is_hypertable(self.root):
            yield Problem(
                "It is a TimescaleDB hypertable, whose rows lie in chunks that the pipeline cannot "
                "follow. Leave it out with exclude_tables."
            )
        if unlogged := [str(e.name) for e in self.leaves if e.kind == "f" or not e.logged]:
            yield Problem(
                f"{' and '.join(unlogged)} {'are' if unlogged[1:] else 'is'} unlogged or foreign, "
                "and changes to such a table are not in the WAL. Make it a logged table, or leave "
                "it out with exclude_tables."
            )
        if not self.options.append_only:
            identities = [self._leaf_identity(*each) for each in self.leaves.items()]
            yield from replica_identity.problems(identities, has_key=bool(definition.key))
        yield joined(each.problem for each in self._published().values() if each.problem)
        if len({(each.columns, each.via_root) for each in self._published().values()}) > 1:
            yield Problem("Its partitions are published in different ways. Publish them alike.")
        if not definition.mirrored:
            yield Problem("It has no column to mirror. Leave it out with exclude_tables.")

    def _leaf_identity(self, leaf: Class, coverage: Coverage) -> LeafIdentity:
        minded = self.major >= 18 or coverage.columns
        unsent = [a for a in self._attributes(leaf) if minded and not _sent(a, coverage)]
        return LeafIdentity(leaf, coverage, self._identity(leaf), unsent)


def _sent(attribute: CatalogColumn, coverage: Coverage) -> bool:
    listed = coverage.columns is None or attribute.name in coverage.columns
    return listed and (
        not attribute.generated or (attribute.generated == "s" and coverage.generated)
    )
