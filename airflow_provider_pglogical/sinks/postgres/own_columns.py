"""Columns that the target's owner has added to a table. They keep their values when rows change.

A changed row is deleted and inserted again, so these values are handed from the one to the other.
Rows meet by their *identity*: the text of their key or, without a key, of all their values.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.kernel.edit import DivergedError
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.postgres.connection import scalar
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.sinks.postgres.target import Target


@dataclass(frozen=True)
class OwnColumns:
    """A table's own columns, and the fields that make up a row's identity."""

    names: Sequence[str]
    unique: bool  # some of them have values that two rows may not share
    before: Sequence[Field]  # in the stored rows
    after: Sequence[Field]  # the same ones, in the new rows

    @classmethod
    def of(cls, target: Target, old: Layout | None, *, replace: bool) -> "OwnColumns | None":
        """Call this before the table is altered. A generated column needs no keeping."""
        if old is None or not target.exists:
            return None
        ours = {field.name for layout in (old, target.layout) for field in layout.fields}
        own = [c for c in target.columns.values() if c.name not in ours and not c.generated]
        if not own or not (pairs := _identifying(old, target.layout, replace=replace)):
            return None
        before, after = zip(*pairs, strict=True)
        # Unless all rows go first, the columns have their new names by the time that some do.
        stored = before if replace else after
        return cls([c.name for c in own], any(c.is_unique for c in own), stored, after)

    @property
    def aliases(self) -> list[str]:
        return [f"own{index}" for index in range(len(self.names))]

    @property
    def returning(self) -> str:
        """For a DELETE from the table, aliased `t`."""
        values = (f"t.{quote(n)} AS {a}" for n, a in zip(self.names, self.aliases, strict=True))
        row = row_text(f"t.{quote(field.name)}" for field in self.before)
        return f"RETURNING {row} AS identity, {', '.join(values)}"

    def kept(self, gone: str, moves: str | None, *, soft_deletes: bool) -> str:
        """A query for the values of the deleted rows, by the `identity` and `copy` that gets them.

        `moves` has the columns `identity`, `destination` and `removed`. Where several rows end
        at one identity, one that moved there and stayed comes first.
        """
        own = ", ".join(self.aliases)
        rows = f"SELECT identity, 1 AS rank, {own} FROM {gone}"
        if moves:
            stays = f"UNION ALL SELECT identity, 2, {own} FROM {gone}"  # as a deleted row
            rows = f"""
                SELECT coalesce(destination, identity) AS identity,
                       coalesce(removed, true)::int AS rank, {own}
                FROM ({numbered(gone)}) g FULL JOIN ({numbered(f"({moves})")}) m
                     USING (identity, copy)
                WHERE coalesce(g.copy, 0) > 0  -- keeps it a full join, and so no nested loop
                {stays if soft_deletes and not self.unique else ""}
            """
        return numbered(f"({rows})", "ORDER BY rank")


def row_text(values: Iterable[str]) -> str:
    """Text compares where a type has no equality, and tells 1.0 from 1.00."""
    return f'ROW({", ".join(values)})::text COLLATE "C"'


def numbered(rows: str, order: str = "") -> str:
    """With a column `copy`, which tells apart the rows of one identity."""
    return f"SELECT *, row_number() OVER (PARTITION BY identity {order}) AS copy FROM {rows} r"


def require_free_names(target: Target, old: Layout, *, replace: bool) -> None:
    """A new column of the source takes over one of its name only if that has no values of note."""
    columns, names = target.columns, {field.attnum: field.name for field in old.fields}
    for field in target.layout.fields:
        renamed_by_hand = field.attnum in names and names[field.attnum] not in columns
        if field.name in names.values() or field.name not in columns or renamed_by_hand:
            continue
        name = quote(field.name)
        values = scalar(
            target.connection, f"SELECT count(DISTINCT {name}::text) FROM {target.rows}"
        )
        if values > columns[field.name].has_default:
            raise PglogicalError(
                f"The source now has a column {name}, and {target.name} has its own of that name, "
                f"whose values would be lost. Drop it, or run: ALTER TABLE {target.name.sql} "
                f"RENAME {name} TO {quote('own_' + field.name)};"
            )
        if values and not replace:
            raise DivergedError(f"{target.name} has its own default in the new column {name}.")


def _identifying(old: Layout, new: Layout, *, replace: bool) -> list[tuple[Field, Field]]:
    """The old key, the new key or the whole row: the first that both layouts have."""
    by_name, by_attnum = {f.name: f for f in new.fields}, {f.attnum: f for f in new.fields}
    shared = {}
    for was in old.fields:
        # Across a new base, an attnum may be another column's.
        field = (replace and by_name.get(was.name)) or by_attnum.get(was.attnum)
        rehashed = was.hashed and old.hash_key_id != new.hash_key_id
        if field and field.hashed == was.hashed and not rehashed:
            shared[was] = field
    for pairs, key in (
        ([pair for pair in shared.items() if pair[0].attnum in old.key], old.key),
        ([pair for pair in shared.items() if pair[1].attnum in new.key], new.key),
    ):
        if key and len(pairs) == len(key):
            return pairs
    whole = ((was, field) for was, field in shared.items() if was in old.source_fields)
    return [(was, field) for was, field in whole if was.type == field.type or not replace]
