"""PostgreSQL's rules for what some publications send of one leaf."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from airflow_provider_pglogical.postgres.connection import Connection, major, scalar
from airflow_provider_pglogical.protocol.identifiers import spell
from airflow_provider_pglogical.source.catalog import Class
from airflow_provider_pglogical.source.problems import Problem, abridged
from airflow_provider_pglogical.source.publishing.publisher import Coverage

# Unlike pg_publication_tables, this locks no table.
_WITHOUT_IDENTITY = """
    SELECT c.oid::regclass::text FROM pg_class c
    WHERE relkind = 'r' AND relpersistence = 'p' AND c.oid >= 16384 AND relreplident <> 'f'
      AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate
                        AND (indisreplident OR indisprimary AND relreplident = 'd'))
      AND (%s OR EXISTS (
          SELECT FROM pg_class a
          WHERE a.oid = ANY(c.oid || ARRAY(SELECT pg_partition_ancestors(c.oid)::oid))
            AND (a.oid = ANY(%s::oid[]) OR a.relnamespace = ANY(%s::oid[]))))
    ORDER BY 1
"""
# ALTER PUBLICATION only ever replaces one row, so its options may have been changed and changed
# back. But our slot keeps every version of that row since the last capture on disk, and currtid2
# leads from each to the newest. A row with one older version at most has been altered only once.
_OLDER_VERSIONS = """
    SELECT count(*)
    FROM CAST(current_setting('block_size') AS int) size,
         generate_series(0, pg_relation_size('pg_publication') / size - 1) block,
         generate_series(1, size / 32) item,
         CAST(format('(%%s,%%s)', block, item) AS tid) place
    WHERE currtid2('pg_publication', place)
          <> ALL (place || ARRAY(SELECT ctid FROM pg_publication WHERE oid <> %s))
"""
_SCHEMAS = """
    SELECT pubname, pnnspid, n.xmin::text
    FROM pg_publication_namespace n JOIN pg_publication p ON p.oid = pnpubid
"""


class Listing(NamedTuple):
    """What one publication sends of a leaf."""

    publication: Any  # its row
    coverage: Coverage
    where: str | None  # from which the pipeline made its row filter

    @property
    def is_complete(self) -> bool:
        row = self.publication
        return bool(row.pubinsert and row.pubupdate and row.pubdelete and row.pubtruncate)


class Rules:
    """Some publications' rows, with those of their tables and schemas. Use it in one snapshot."""

    def __init__(self, connection: Connection, publications: list[Any], members: list[Any]) -> None:
        self._connection, self._publications = connection, publications
        self._members = {(row.home, row.relid): row for row in members}
        rows = connection.execute(_SCHEMAS) if major(connection) >= 15 else ()
        self._schemas = {(name, schema): version for name, schema, version in rows}
        self._versions = {each.pubname: self._options_version(each) for each in publications}
        self._without_identity = cache(self._find_without_identity)

    def listings(self, ancestry: Sequence[Class]) -> Iterable[Listing]:
        return filter(None, (self._listing(each, ancestry) for each in self._publications))

    def _listing(self, publication: Any, ancestry: Sequence[Class]) -> Listing | None:
        """Whether a publication has the leaf, and which of its ancestors it is sent as."""
        name, everything = publication.pubname, publication.puballtables
        listed = [self._members.get((name, each.oid)) for each in ancestry]
        by_schema = [self._schemas.get((name, each.namespace)) for each in ancestry]
        levels = [n for n in range(len(ancestry)) if everything or listed[n] or by_schema[n]]
        if not levels:
            return None
        level = levels[-1] if publication.pubviaroot else 0
        entry = None if everything or by_schema[level] else listed[level]
        columns = frozenset(entry.columns) if entry and entry.columns else None
        misplaced = (
            f"Publication {spell(name)} sends it as {ancestry[level].name}. Publish its root."
        )
        rows = [row.version for row in listed if row]
        schemas = sorted(set(filter(None, by_schema)))
        # A table may have left its schema and come back. A new partition has had no such chance.
        moved = [ancestry[levels[-1]]] if by_schema[levels[-1]] else []
        version = [publication.version, *rows, *(e.name_version for e in moved), *schemas]
        membership = [self._versions[name], *rows, *(e.schema_version for e in moved), *schemas]
        coverage = Coverage(
            version="+".join(version),
            membership="+".join(membership),
            columns=columns,
            row_filter=entry.row_filter if entry else None,
            via_root=level > 0,
            listed=bool(listed[0]),
            generated=bool(
                publication.generated or (columns and publication.generated is not None)
            ),
            problem=Problem(misplaced) if 0 < level < len(ancestry) - 1 else None,
            filter_columns=frozenset(entry.filter_columns if entry and entry.declared else ()),
        )
        return Listing(publication, coverage, entry.declared if entry else None)

    def combined(self, listings: Sequence[Listing], *, append_only: bool) -> Coverage:
        """What all of them send together."""
        heeded = [each for each in listings if each.coverage.via_root] or listings
        if len({each.coverage.columns for each in heeded}) > 1:
            text = "Its publications have different column lists. Make them one."
            return Coverage(problem=Problem(text))
        # Each kind of change is filtered only by the publications that send it.
        filters = [each.coverage.row_filter for each in heeded if each.publication.pubinsert]
        lacks = _inserts_problems(heeded) if append_only else self._changes_problems(heeded)
        problems = [*map(Problem, lacks), *(each.coverage.problem for each in heeded)]
        return heeded[0].coverage._replace(
            version=" ".join(each.coverage.version for each in listings),
            membership=" ".join(each.coverage.membership for each in listings),
            row_filter=" ".join(map(str, filters)) if filters and all(filters) else None,
            problem=next(filter(None, problems), None),
            sends_edits=any(e.publication.pubupdate or e.publication.pubdelete for e in listings),
            sends_truncations=any(each.publication.pubtruncate for each in heeded),
        )

    def _changes_problems(self, listings: Sequence[Listing]) -> Iterator[str]:
        if any(each.is_complete and not each.coverage.row_filter for each in listings):
            return  # the others add nothing, as when an insert-only one has the whole schema
        for publication in (each.publication for each in listings if not each.is_complete):
            way_out = (
                f"have its owner run: ALTER PUBLICATION {publication.sql} "
                "SET (publish = 'insert, update, delete, truncate');"
            )
            if tables := self._without_identity(publication):
                way_out = (
                    "put the table in a publication that sends them all. If this one did, the "
                    f"application's UPDATE and DELETE would fail on {abridged(tables)}, for lack "
                    "of a replica identity."
                )
            yield (
                f"Publication {spell(publication.pubname)} leaves out some kinds of change. To "
                f"copy only inserts, use Table(append_only=True). Or else {way_out}"
            )

    def _find_without_identity(self, publication: Any) -> list[str]:
        """The tables that keep a publication from sending updates and deletes too."""
        if publication.pubupdate and publication.pubdelete:
            return []
        name, listed = publication.pubname, (self._members, self._schemas)
        oids = ([oid for home, oid in each if home == name] for each in listed)
        rows = self._connection.execute(_WITHOUT_IDENTITY, [publication.puballtables, *oids])
        return [table for (table,) in rows]

    def _options_version(self, publication: Any) -> str:
        """This differs if the publication's options may have, but not after one OWNER TO."""
        if scalar(self._connection, _OLDER_VERSIONS, publication.oid) > 1:
            return str(publication.version)
        return f"{publication.oid}:{publication.pubviaroot}:{publication.generated}"


def _inserts_problems(listings: Sequence[Listing]) -> Iterator[str]:
    if not any(each.publication.pubinsert for each in listings):
        name = spell(listings[0].publication.pubname)
        yield f"Publication {name} leaves out inserts. Put the table in one that sends them."
    updating = [each for each in listings if each.publication.pubupdate]
    if updating and all(each.coverage.row_filter for each in updating):
        yield (
            f"It is append-only, but publication {spell(updating[0].publication.pubname)} sends an "
            "update that enters its row filter as if it were an insert. Have the table moved to a "
            "publication with publish = 'insert, truncate', or turn append_only off."
        )
