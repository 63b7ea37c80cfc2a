"""Work out one table's definition: its columns, its key, and whatever rules it out."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from airflow_provider_pglogical.config.selection import EXCLUDE, HASH, Selection
from airflow_provider_pglogical.log import hashing
from airflow_provider_pglogical.log.definition import Column, Definition, Leaf
from airflow_provider_pglogical.source import generated_columns
from airflow_provider_pglogical.source.catalog import Catalog, CatalogColumn, Class, Index
from airflow_provider_pglogical.source.problems import Problem, joined
from airflow_provider_pglogical.source.protection.columns import Protection
from airflow_provider_pglogical.source.publishing import replica_identity
from airflow_provider_pglogical.source.publishing.publisher import Cover, Coverage, Wanted
from airflow_provider_pglogical.source.publishing.replica_identity import (
    PUBLISH_GENERATED,
    PublishedLeaf,
)


@dataclass(frozen=True)
class Context:
    """What all tables of one `table_reader.read` share."""

    catalog: Catalog
    cover: Cover
    selection: Selection
    generation: int
    replayed: bool
    hash_key: str | None = field(repr=False)


class TableDefiner:
    """One table's catalog rows, beside its definition as of the last capture."""

    def __init__(
        self, context: Context, oid: int, protection: Protection, before: Definition | None
    ) -> None:
        self._context, self._protection, self._before = context, protection, before
        self._catalog = catalog = context.catalog
        self._root, self._attributes = catalog.classes[oid], catalog.attributes[oid]
        self._ancestors = catalog.inherits_from(self._root)
        self._options = context.selection.options_of(str(self._root.name), self._ancestors)
        self._known_leaves = {(e.oid, e.attachment): e for e in before.leaves} if before else {}
        self._leaves = [
            PublishedLeaf.of(catalog, each, context.cover(catalog.ancestry(each), self._options))
            for each in catalog.trees[oid]
            if each.kind != "p"
        ]
        # While some partitions are published, the others only wait, and are copied once they are.
        coverages = [leaf.coverage for leaf in self._leaves]
        published = [each for each in coverages if not each.unpublished]
        self._waiting = [each for each in coverages if each.unpublished and published]
        self._published = published or coverages
        self._coverage = next(iter(self._published), Coverage())

    def wanted(self) -> Wanted:
        root, coverage, append_only = self._root, self._coverage, self._options.append_only
        columns = {a.name: self._column(a) for a in self._attributes if coverage.sends(a)}
        unique = self._unique_indexes({c.attnum for c in columns.values() if c.mirrored})
        key = None if append_only else self._key(unique)
        full = any(leaf.is_full for leaf in self._leaves)
        hashes = any(column.hashed for column in columns.values())
        definition = Definition(
            name=str(root.name),
            oid=root.oid,
            columns=tuple(columns.values()),
            last_attnum=root.last_attnum,
            key=tuple(key.attnums) if key else (),
            key_version=str(key.oid) if key and full else "",
            leaves=tuple(self._leaf(leaf, columns) for leaf in self._leaves),
            via_root=coverage.via_root,
            excluded=self._protection.excluded,
            misfit=next(filter(None, self._misfits()), None),
            key_objects=tuple(filter(None, [key.oid, key.constraint])) if key else (),
            column_list=coverage.columns is not None,
            comment=self._catalog.comments.get((root.oid, 0)),
            append_only=append_only,
            unique_columns=tuple(unique[0].attnums) if append_only and unique else (),
            ancestors=self._ancestors,
            hash_key_id=hashing.key_id(self._context.hash_key) if hashes else "",
            sink_misfits=self._protection.sink_misfits,
            generation=self._context.generation,
        )
        if problem := next(filter(None, self._problems(definition)), None):
            if not self._options.pattern.matches(root.name):
                problem = problem._replace(
                    text=f"It is selected because it inherits from {next(iter(self._ancestors))}, "
                    f"and exclude_tables would leave it out. {problem.text}"
                )
            definition = replace(definition, problem=problem.text)
        listed = None
        # Under FULL, a column list would break its updates. For a root, it would be refused.
        if any(definition.excluded.values()) and root.kind != "p" and (append_only or not full):
            identity = (
                self._leaves[0].identity if coverage.lists_identity or not append_only else ()
            )
            listed = frozenset([*(column.name for column in definition.mirrored), *identity])
        identities = {leaf.name: leaf.identity for leaf in self._leaves}
        return Wanted(definition, listed, self._options.where, identities, problem)

    def warnings(self) -> Iterator[str]:
        yield from self._protection.warnings
        if self._options.append_only:
            yield from replica_identity.append_only_warnings(self._leaves)

    def _problems(self, definition: Definition) -> Iterator[Problem | None]:
        """Advice to publish it comes after all that would then break the application's writes."""
        if self._protection.problem:
            yield Problem(self._protection.problem)
        if self._root.name in self._catalog.hypertables:
            yield Problem(
                "It is a TimescaleDB hypertable, whose rows lie in chunks that the pipeline cannot "
                "follow. Leave it out with exclude_tables."
            )
        if unlogged := [e.name for e in self._leaves if e.row.kind == "f" or not e.row.logged]:
            yield Problem(
                f"{' and '.join(unlogged)} {'are' if unlogged[1:] else 'is'} unlogged or foreign, "
                "and changes to such a table are not in the WAL. Make it a logged table, or leave "
                "it out with exclude_tables."
            )
        if not self._options.append_only:
            yield from replica_identity.problems(self._leaves, has_key=bool(definition.key))
        yield joined(each.problem for each in self._published)
        if len({(each.columns, each.via_root) for each in self._published}) > 1:
            yield Problem("Its partitions are published in different ways. Publish them alike.")
        if not definition.mirrored:
            yield Problem("It has no column to mirror. Leave it out with exclude_tables.")

    def _misfits(self) -> Iterator[str | None]:
        """Why its options hold it up, though the log can keep its changes."""
        yield self._protection.misfit
        yield from (leaf.coverage.misfit for leaf in self._leaves)
        if not self._options.append_only:
            outside = {e.name: e.coverage.filter_columns - e.identity for e in self._leaves}
            yield replica_identity.filter_problem(outside)
        options, version = self._protection.options, self._catalog.major
        stored = [
            a for a in self._attributes if a.generated == "s" and options.get(a.name) != EXCLUDE
        ]
        if self._context.selection.generated_columns and stored and self._leaves:
            if version < generated_columns.SINCE:
                yield generated_columns.too_old(version)
            elif not self._coverage.generated:
                yield (
                    f"generated_columns is on, but column {stored[0].name!r} is not published. "
                    f"{PUBLISH_GENERATED}, or put the column in exclude_columns."
                )
        if problem := joined(each.problem for each in self._waiting):
            yield problem.text

    def _column(self, attribute: CatalogColumn) -> Column:
        column, option = (
            self._catalog.column(attribute),
            self._protection.options.get(attribute.name),
        )
        asked_for, version = self._context.selection.generated_columns, self._catalog.major
        unwanted = attribute.generated and not (asked_for and version >= generated_columns.SINCE)
        if unwanted or option == EXCLUDE:
            return replace(column, mirrored=False)
        missing, varies = self._missing(attribute, option == HASH)
        return replace(column, missing=missing, missing_varies=varies, hashed=option == HASH)

    def _missing(self, attribute: CatalogColumn, hashed: bool) -> tuple[str | None, bool]:
        """A column's value in rows that are older than it, and whether the partitions disagree.

        Partitions come and go with values of their own, but that of the table's rows stays.
        """
        key, known = self._context.hash_key, self._known_leaves

        def stored(text: str | None) -> str | None:
            return key and hashing.digest(text, key) if hashed else text

        leaves = [leaf.row for leaf in self._leaves]
        if self._before and self._root.kind == "p":
            was = self._before.by_attnum.get(attribute.attnum)
            if was and was.mirrored and was.type_oid == attribute.type_oid:
                if not was.hashed:
                    return stored(was.missing), was.missing_varies
                if hashed and self._before.hash_key_id == hashing.key_id(key):
                    return was.missing, was.missing_varies
            leaves = [e for e in leaves if (e.oid, e.attachment) in known or self._born_attached(e)]
        # A leaf that is new, or was rewritten, may have no row that is older than the column.
        old_files = {(each.oid, each.filenode) for each in known.values()}
        values = {
            a.missing
            for leaf in leaves
            for a in self._catalog.attributes[leaf.oid]
            if a.name == attribute.name
            and (a.missing is not None or (leaf.oid, leaf.filenode) in old_files)
        }
        return (None, True) if len(values) > 1 else (stored(next(iter(values), None)), False)

    def _born_attached(self, leaf: Class) -> bool:
        if known := self._known_leaves.get((leaf.oid, leaf.attachment)):
            return known.born_attached
        # WAL has no command IDs, and only those tell PARTITION OF from a table that one
        # transaction made, filled and attached.
        if self._context.replayed or not leaf.parent:
            return False
        partitions = self._catalog.ancestry(leaf)[:-1]
        return all(any(a.original for a in self._catalog.attributes[e.oid]) for e in partitions)

    def _leaf(self, leaf: PublishedLeaf, columns: dict[str, Column]) -> Leaf:
        row, coverage = leaf.row, leaf.coverage
        names = (attribute.name for attribute in self._catalog.attributes[row.oid])
        return Leaf(
            oid=row.oid,
            name=leaf.name,
            filenode=row.filenode,
            order=tuple(columns[name].attnum for name in names if name in columns),
            attachment=row.attachment,
            born_attached=self._born_attached(row),
            publishing=coverage.version,
            row_filter=coverage.row_filter,
            toast_oid=row.toast_oid,
            stays_logged=coverage.listed,
            version=row.version,
            truncated=row.truncated,
            membership=coverage.membership,
            sends_truncations=coverage.sends_truncations,
        )

    def _unique_indexes(self, mirrored: set[int]) -> list[Index]:
        """Those of the whole table, on columns that are copied and never NULL."""
        usable = mirrored & {a.attnum for a in self._attributes if a.not_null}
        return [e for e in self._catalog.indexes[self._root.oid] if usable.issuperset(e.attnums)]

    def _key(self, unique: list[Index]) -> Index | None:
        """One whose columns every leaf sends with old rows. If several do, the choice stays."""
        earlier = list(self._before.key) if self._before else None
        for index in sorted(unique, key=lambda each: each.attnums != earlier):
            names = self._catalog.columns_of(index)
            if all(names <= leaf.identity for leaf in self._leaves):
                return index
        return None
