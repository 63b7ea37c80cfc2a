"""A table in the target database: create it, or bring its columns in line with the source's."""

import contextlib
from functools import cached_property
from operator import attrgetter
from typing import Any

from psycopg import sql
from psycopg.errors import InsufficientPrivilege

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.kernel.edit import DivergedError
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.postgres import type_shapes
from airflow_provider_pglogical.postgres.connection import Connection, scalar
from airflow_provider_pglogical.postgres.type_shapes import Shape
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.sinks.postgres import columns, holding, money, references
from airflow_provider_pglogical.sinks.postgres.columns import Column, source_shape
from airflow_provider_pglogical.sinks.postgres.pool import prepared

_TABLE = """
    SELECT oid, relkind,
           EXISTS (SELECT FROM pg_trigger WHERE tgenabled = 'O' AND tgrelid = ANY(
               c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)))) AS has_triggers,
           EXISTS (SELECT FROM pg_index
                   WHERE indrelid = c.oid AND indisunique AND indisvalid AND indimmediate
                     AND indpred IS NULL AND indexprs IS NULL
                     AND %s::text[] = ARRAY(
                         SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid
                            AND attnum = ANY(indkey[:indnkeyatts - 1]) ORDER BY attname)
           ) AS enforces_key
    FROM pg_class c
    WHERE oid = (SELECT to_regclass(%s)::oid) AND relkind <> 'c'  -- which may stand in for it
"""
_KEY = """
    SELECT conname,
           ARRAY(SELECT attname::text FROM pg_attribute
                 WHERE attrelid = conrelid AND attnum = ANY(conkey))
    FROM pg_constraint WHERE conrelid = %s::regclass AND contype = 'p'
"""
_TYPES = """
    SELECT name, oid FROM unnest(%s::text[]) name JOIN pg_type ON oid = to_regtype(name)
    WHERE obj_description(coalesce(nullif(typelem, 0), oid), 'pg_type') IS DISTINCT FROM %s
"""
_SAME_CURRENCY = "Give the target's database the source's lc_monetary, with ALTER DATABASE."


class Target:
    """The table that is to have a layout, as one connection sees it."""

    def __init__(self, connection: Connection, layout: Layout) -> None:
        self.connection, self.layout = connection, layout
        self.name = TableName.parse(layout.target)
        key = sorted(field.name for field in layout.key_fields)
        found = prepared(connection, _TABLE, [key, self.name.sql]).fetchone()
        self.has_triggers = bool(found and found.has_triggers)  # foreign keys are triggers too
        self.enforces_key = bool(found and found.enforces_key)  # by an index, at once
        self.takes_copy = not found or found.relkind in "rp"
        self.exists, self.oid = bool(found), found.oid if found else 0
        # For a FROM clause: its own rows, and not those of tables that inherit from it.
        self.rows = self.name.sql if found and found.relkind == "p" else f"ONLY {self.name.sql}"

    @cached_property
    def columns(self) -> dict[str, Column]:
        return columns.read(self.connection, self.name)

    def has_rows(self) -> bool:
        return bool(scalar(self.connection, f"SELECT true FROM {self.rows} LIMIT 1"))

    def emptying(self) -> str:
        """SQL that takes all its rows away, and no other table's."""
        if not self.has_triggers:
            return f"TRUNCATE {self.rows};"
        quietly = "SET LOCAL session_replication_role = replica"  # or a foreign key would act
        return f"BEGIN; {quietly}; DELETE FROM {self.rows}; COMMIT;"

    def create(self) -> None:
        schema = quote(self.name.schema)
        if not scalar(self.connection, "SELECT to_regnamespace(%s)", schema):
            self.connection.execute(f"CREATE SCHEMA {schema}")
        fields = ", ".join(f"{quote(f.name)} {self._type(f)}" for f in self.layout.fields)
        statement = f"CREATE TABLE {self.name.sql} ({fields})"
        references.create_table(self.connection, self.name, statement)

    def comment(self, old: Layout | None) -> None:
        """Only comments that have changed are set, so the owner's own stay."""
        for name, text in self.layout.changed_comments(old).items():
            what = f"COLUMN {self.name.sql}.{quote(name)}" if name else f"TABLE {self.name.sql}"
            comment = sql.Literal(text).as_string(self.connection)
            # A role that may write a table need not own it.
            with contextlib.suppress(InsufficientPrivilege), self.connection.transaction():
                self.connection.execute(f"COMMENT ON {what} IS {comment}")

    def alter(self, action: str) -> None:
        self.connection.execute(f"ALTER TABLE {self.name.sql} {action}")
        vars(self).pop("columns", None)

    def add_key(self) -> None:
        if key := ", ".join(quote(field.name) for field in self.layout.key_fields):
            self.alter(f"ADD PRIMARY KEY ({key})")
            # Without statistics, the planner may scan the whole table for a few keys.
            self.connection.execute(f"ANALYZE {self.name.sql} ({key})")
        elif self.layout.is_merged:  # so that one member's rows are found without the others'
            whose = ", ".join(cdc_columns.MEMBER.values())
            self.connection.execute(f"CREATE INDEX ON {self.name.sql} ({whose})")

    def drop_key(self) -> None:
        for name, key in self.connection.execute(_KEY, [self.name.sql]).fetchall():
            self.alter(f"DROP CONSTRAINT {quote(name)}")
            for column in key:
                self.alter(f"ALTER {quote(column)} DROP NOT NULL")

    def evolve(self, old: Layout | None, *, emptied: bool) -> None:
        """Across a new base, attnums mean nothing, so an emptied table goes by names."""
        actual = dict(self.columns)
        identity = attrgetter("name" if emptied else "attnum")
        before = {identity(field): field for field in (old.fields if old else ())}
        for field in self.layout.fields:
            was, name = before.pop(identity(field), None), quote(field.name)
            if was and was.name != field.name and was.name in actual:
                self.alter(f"RENAME {quote(was.name)} TO {name}")
                actual[field.name] = actual.pop(was.name)
            if field.name not in actual:
                if was and not emptied:
                    raise DivergedError(f"{self.name} lacks column {name}.")
                self.alter(f"ADD {name} {self._type(field)}")
            else:
                self._retype(actual[field.name], was, field, emptied=emptied)
        for dropped in before.values():
            self.alter(f"DROP IF EXISTS {quote(dropped.name)}")

    def _retype(self, column: Column, was: Field | None, field: Field, *, emptied: bool) -> None:
        """A column follows the source's change of type if it had the old one, or has to."""
        name, holds = quote(field.name), self._holds(column, field)
        if was and was.type != field.type and (column.type == was.type or not holds):
            kind = self._type(field)
            self.alter(f"ALTER {name} TYPE {kind} USING {name}::text::{kind}")
        elif not holds:
            raise PglogicalError(self._misfit(column, field, written=was is not None))
        elif was and not emptied and column.amount_places(was) != column.amount_places(field):
            raise DivergedError(
                f"The source's money in {name} of {self.name} has other places now."
            )

    def _misfit(self, column: Column, field: Field, *, written: bool) -> str:
        name, kind = quote(field.name), self._type(field)
        found = f"Column {name} of {self.name} is {column.type}, which"
        alter = f"ALTER TABLE {self.name.sql} ALTER {name} TYPE {kind} USING"
        places = money.places(source_shape(field))
        if places is not None and kind == "numeric" and column.base_type == "money":
            return (
                f"{found} has {places} decimal places in the source, and not here. "
                f"{_SAME_CURRENCY} Or run: {alter} {money.as_amount(name, places)};"
            )
        if column.type == field.type:
            found += " the target defines otherwise than the source, so that it"
        repair = " If it has cut values, also run a repair without a start." if written else ""
        run = f"Run: {alter} {name}::text::{kind};"
        return f"{found} cannot hold every {field.type} exactly.{repair} {run}"

    def _holds(self, column: Column, field: Field) -> bool:
        source = source_shape(field)
        if (column.type == field.type and not source) or column.amount_places(field) is not None:
            return True
        own = self._shape(column.oid, column.typmod)
        return holding.holds(own, source or Shape.named(field.type))

    def _type(self, field: Field) -> str:
        """The source's type if the target has the same, and not only one of its name."""
        source, namesake = source_shape(field), self._namesakes.get(field.type)
        if namesake and (not source or holding.is_same(self._shape(namesake.oid, -1), source)):
            return field.type
        if not source or not (places := money.places_within(source)):
            return "text"
        if money.places(source) is not None and (namesake or places != {money.PINNED_PLACES}):
            return "numeric"
        if places - {money.PINNED_PLACES, type_shapes.money_places(self.connection)}:
            raise PglogicalError(
                f"Column {quote(field.name)} has money in it, which has {min(places)} decimal "
                f"places in the source, and not in the target. {_SAME_CURRENCY}"
            )
        return "text"

    def _shape(self, oid: int, typmod: int) -> Shape:
        return type_shapes.read(self.connection, [(oid, typmod)])[oid, typmod]

    @cached_property
    def _namesakes(self) -> dict[str, Any]:
        names = sorted({field.type for field in self.layout.fields})
        return {
            row.name: row for row in self.connection.execute(_TYPES, [names, references.COMMENT])
        }
