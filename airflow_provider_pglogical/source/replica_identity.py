"""What a table's leaves need before they can be published, and the SQL that gives it to them.

Publishing a table publishes all its partitions. So each problem names every leaf that has it, and
no advice to publish may come before these: the application's writes to the others would fail.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.source.advice import Problem, Statement, script, some
from airflow_provider_pglogical.source.catalog import CatalogColumn, Class
from airflow_provider_pglogical.source.publishing.publisher import Coverage

PUBLISH_GENERATED = "Run ALTER PUBLICATION ... SET (publish_generated_columns = stored)"


class LeafIdentity(NamedTuple):
    """One leaf's replica identity, and how the leaf is published."""

    leaf: Class
    coverage: Coverage
    columns: set[str]
    unsent: list[CatalogColumn]  # the server refuses updates while the identity has one of these

    @property
    def breaking(self) -> list[CatalogColumn]:
        return [column for column in self.unsent if column.name in self.columns]

    @property
    def may_be_full(self) -> bool:
        would_break = self.coverage.columns or (self.columns and self.unsent)
        return self.coverage.allows_full and not would_break


def problems(leaves: Sequence[LeafIdentity], *, has_key: bool) -> Iterator[Problem]:
    """For a table whose updates and deletes are to be followed."""
    keyless = [] if has_key else [each for each in leaves if each.leaf.identity != "f"]
    if lacking := [each for each in keyless if not each.columns]:
        text = (
            "no replica identity, so the application's UPDATE and DELETE fail while {0} published. "
            "To copy only {1} inserts, use Table(append_only=True). Or else add a primary key that "
            "is not deferrable"
        )
        one, many = text.format("it is", "its"), text.format("they are", "their")
        own = f"{_names(lacking)} {f'have {many}' if lacking[1:] else f'has {one}'}"
        yield _or_full(own, f"They, or their partitions, have {many}", keyless)
    if broken := [each for each in leaves if each.breaking]:
        column = broken[0].breaking[0]
        yield Problem(
            f"The replica identity of {', '.join(str(each.leaf.name) for each in broken)} has "
            f"column {column.name!r}, which is not published, so the application's UPDATE and "
            "DELETE fail while the table is. "
            f"{PUBLISH_GENERATED if column.generated == 's' else 'Publish that column'}, "
            "or use a primary key without it as the identity."
        )
    if keyless:
        text = (
            "holds no key of the whole table that is free of generated and excluded columns, and "
            "of NULL. Add such a primary key"
        )
        own = f"The replica identity of {_names(keyless)} {text}"
        yield _or_full(own, f"The replica identity of each {text}", keyless)


def make_full(leaf: TableName) -> Statement:
    return Statement(f"ALTER TABLE {leaf.sql} REPLICA IDENTITY FULL")


def _names(leaves: Sequence[LeafIdentity]) -> str:
    return some([str(each.leaf.name) for each in leaves])


def _or_full(own: str, plural: str, leaves: Sequence[LeafIdentity]) -> Problem:
    """Offer REPLICA IDENTITY FULL too, where that works."""
    if not all(each.may_be_full for each in leaves):
        return Problem(f"{own}.", f"{plural}.")
    statements = tuple(make_full(each.leaf.name) for each in leaves)
    if any(each.leaf.parent for each in leaves):
        own += ", which new partitions inherit"
    return Problem(f"{own}, or run: {script(statements)}", f"{plural}, or run:", statements)
