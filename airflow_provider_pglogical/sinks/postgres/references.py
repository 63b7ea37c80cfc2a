"""Columns of the reg* types, whose values name objects that the target database may lack.

A missing relation gets a stand-in: an empty composite type, the lightest thing that is a relation.
"""

import re
from collections.abc import Sequence

import psycopg

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.postgres.connection import Connection, scalar
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.sinks.postgres.columns import Column

COMMENT = "Stands in for a relation that a mirrored regclass value names (pglogical)."
_REFUSALS = (psycopg.ProgrammingError, psycopg.DataError, psycopg.NotSupportedError)
_ONE_AT_A_TIME = "SELECT pg_advisory_xact_lock(hashtext('pglogical sink'), hashtext('stand-ins'))"
# A stand-in, or a table of ours that was dropped.
_PREDECESSORS = """
    SELECT oid, true AS stands_in FROM pg_class
    WHERE oid = to_regclass(%(sql)s) AND obj_description(reltype, 'pg_type') = %(comment)s
    UNION ALL
    SELECT relation::oid, false FROM _cdc.watermarks
    WHERE target = %(target)s AND NOT EXISTS (SELECT FROM pg_class WHERE oid = relation)
"""
_POINTERS = """
    SELECT relation::text AS holder, attname AS name, typcategory = 'A' AS is_array
    FROM _cdc.watermarks JOIN pg_attribute ON attrelid = relation JOIN pg_type t ON t.oid = atttypid
    WHERE ARRAY[t.oid, typbasetype] && ARRAY['regclass'::regtype::oid, 'regclass[]'::regtype::oid]
      AND attgenerated = '' AND NOT attisdropped
"""


def is_reference(kind: str) -> bool:
    """Types outside pg_catalog are spelled with their schema."""
    return bool(re.fullmatch(r"reg[a-z]+(\[\])?", kind))


def resolves(connection: Connection, column: Column, staged: str, *, stand_ins: bool) -> bool:
    """Whether the column takes every text of the query `staged`, and prints it so."""
    if _prints_alike(connection, column, staged):
        return True
    if stand_ins and column.base_type.removesuffix("[]") == "regclass":
        with connection.transaction():
            if _stand_in(connection, column, staged) and _prints_alike(connection, column, staged):
                return True
            raise psycopg.Rollback
    return False


def create_table(connection: Connection, table: TableName, statement: str) -> None:
    """Run CREATE TABLE, and have the stored values that bear its name point to it."""
    names = {"sql": table.sql, "target": str(table), "comment": COMMENT}
    predecessors = connection.execute(_PREDECESSORS, names).fetchall()
    if any(each.stands_in for each in predecessors):
        connection.execute(_ONE_AT_A_TIME)
        connection.execute(f"DROP TYPE {table.sql}")
    connection.execute(statement)
    if predecessors:
        new = scalar(connection, "SELECT %s::regclass::oid", table.sql)
        _point(connection, [each.oid for each in predecessors], new)


def _point(connection: Connection, predecessors: Sequence[int], new: int) -> None:
    for pointer in connection.execute(_POINTERS).fetchall():
        name = quote(pointer.name)
        for old in predecessors:
            before, after = f"{old}::oid::regclass", f"{new}::oid::regclass"
            change = f"{after} WHERE {name} = {before}"
            if pointer.is_array:
                replaced = f"array_replace({name}::regclass[], {before}, {after})"
                change = f"{replaced} WHERE {before} = ANY({name})"
            connection.execute(f"UPDATE {pointer.holder} SET {name} = {change}")


def _prints_alike(connection: Connection, column: Column, staged: str) -> bool:
    """A number may name another object here, so it is not enough that the cast succeeds."""
    differs = f"SELECT true FROM ({staged}) s (v) WHERE {column.cast('v')}::text <> v LIMIT 1"
    try:
        with connection.transaction():
            return not scalar(connection, differs)
    except _REFUSALS:
        return False


def _stand_in(connection: Connection, column: Column, staged: str) -> bool:
    """Whether a stand-in could be made for each relation that is missing."""
    value = "unnest(v::text[])" if column.base_type.endswith("[]") else "v"
    missing = f"""
        SELECT parse_ident(name) FROM (SELECT DISTINCT {value} FROM ({staged}) s (v)) names (name)
        WHERE CASE WHEN name !~ '^([0-9]+|-)$' THEN to_regclass(name) IS NULL END
    """
    connection.execute(_ONE_AT_A_TIME)
    try:
        with connection.transaction():
            for (parts,) in connection.execute(missing).fetchall():
                name = TableName(*["pg_catalog", *parts][-2:])
                if name.schema.startswith("pg_"):  # PostgreSQL's own, or a session's
                    return False
                if not scalar(connection, "SELECT to_regnamespace(%s)", quote(name.schema)):
                    connection.execute(f"CREATE SCHEMA {quote(name.schema)}")
                connection.execute(f"CREATE TYPE {name.sql} AS ()")
                connection.execute(f"COMMENT ON TYPE {name.sql} IS '{COMMENT}'")
    except _REFUSALS:
        return False
    return True
