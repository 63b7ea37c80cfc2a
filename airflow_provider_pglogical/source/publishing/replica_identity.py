"""When publishing a table would make the application's UPDATE and DELETE fail, and how to mend it.

Publishing a table publishes all its partitions. So each problem names every leaf that has it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.source.catalog import Catalog, CatalogColumn, Class
from airflow_provider_pglogical.source.problems import Problem, Statement, abridged, script
from airflow_provider_pglogical.source.publishing.publisher import Coverage

PUBLISH_GENERATED = "Run ALTER PUBLICATION ... SET (publish_generated_columns = stored)"


class PublishedLeaf(NamedTuple):
    """A leaf, how it is published, and its replica identity."""

    row: Class
    name: str
    coverage: Coverage
    identity: set[str]  # the columns by which the server names the row of an update or a delete
    unsent: list[CatalogColumn]  # the server refuses updates while the identity has one of these

    @classmethod
    def of(cls, catalog: Catalog, row: Class, coverage: Coverage) -> Self:
        minded = catalog.attributes[row.oid] if catalog.major >= 18 or coverage.columns else ()
        unsent = [attribute for attribute in minded if not coverage.sends(attribute)]
        return cls(row, str(row.name), coverage, catalog.replica_identity(row), unsent)

    @property
    def is_full(self) -> bool:
        return self.row.identity == "f"

    @property
    def may_be_full(self) -> bool:
        would_break = self.coverage.columns or (self.identity and self.unsent)
        return self.coverage.allows_full and not would_break


def problems(leaves: Sequence[PublishedLeaf], *, has_key: bool) -> Iterator[Problem]:
    """For a table whose updates and deletes are to be followed."""
    keyless = [] if has_key else [each for each in leaves if not each.is_full]
    if lacking := [each.name for each in keyless if not each.identity]:
        text = (
            "no replica identity, so the application's UPDATE and DELETE fail while {0} published. "
            "To copy only {1} inserts, use Table(append_only=True). Or else add a primary key that "
            "is not deferrable"
        )
        one, many = text.format("it is", "its"), text.format("they are", "their")
        own = f"{abridged(lacking)} {f'have {many}' if lacking[1:] else f'has {one}'}"
        yield _or_full(own, f"They, or their partitions, have {many}", keyless)
    unsent = {each.name: [a for a in each.unsent if a.name in each.identity] for each in leaves}
    if broken := [name for name, columns in unsent.items() if columns]:
        column = unsent[broken[0]][0]
        yield Problem(
            f"The replica identity of {', '.join(broken)} has column {column.name!r}, which is not "
            "published, so the application's UPDATE and DELETE fail while the table is. "
            f"{PUBLISH_GENERATED if column.generated == 's' else 'Publish that column'}, "
            "or use a primary key without it as the identity."
        )
    if keyless:
        text = (
            "holds no key of the whole table that is free of generated and excluded columns, and "
            "of NULL. Add such a primary key"
        )
        own = f"The replica identity of {abridged([each.name for each in keyless])} {text}"
        yield _or_full(own, f"The replica identity of each {text}", keyless)


def append_only_warnings(leaves: Sequence[PublishedLeaf]) -> Iterator[str]:
    if names := [each.name for each in leaves if each.coverage.sends_edits and not each.identity]:
        yield (
            f"{' and '.join(names)} {'each ' * bool(names[1:])}has no replica identity and is in a "
            "publication that sends updates or deletes, so the application's UPDATE and DELETE "
            "fail on it. If it needs those, have it published only with "
            "publish = 'insert, truncate'."
        )


def filter_problem(outside: Mapping[str, Collection[str]]) -> str | None:
    """`outside` has, for each leaf, the columns of a `where` that its replica identity lacks.

    PostgreSQL publishes such a filter without a word, and objects at each write.
    """
    if not (leaves := [leaf for leaf, columns in outside.items() if columns]):
        return None
    return (
        f"Its where uses column {min(outside[leaves[0]])!r}, which is not in the replica identity "
        f"of {abridged(leaves)}, so the application's UPDATE and DELETE fail while that filter is "
        "published. Filter by the key's columns, or add append_only=True, or run: "
        f"{script(map(_make_full, leaves))}"
    )


def _make_full(leaf: str) -> Statement:
    return Statement(f"ALTER TABLE {TableName.parse(leaf).sql} REPLICA IDENTITY FULL")


def _or_full(own: str, plural: str, leaves: Sequence[PublishedLeaf]) -> Problem:
    """Offer REPLICA IDENTITY FULL too, where that works."""
    if not all(each.may_be_full for each in leaves):
        return Problem(f"{own}.", f"{plural}.")
    statements = tuple(_make_full(each.name) for each in leaves)
    if any(each.row.parent for each in leaves):
        own += ", which new partitions inherit"
    return Problem(f"{own}, or run: {script(statements)}", f"{plural}, or run:", statements)
