"""What a type is made of. Two databases may give one name to different types."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from airflow_provider_pglogical.postgres.connection import Connection, scalar
from airflow_provider_pglogical.protocol import oids

_FIRST_USER_OID = 16384
_MONEY_ARRAY = 791

TypeRef = tuple[int, int]  # a type's OID, and its modifier

_TYPES = """
    SELECT t.oid, typmod, format_type(t.oid, typmod) AS name, kind,
           CASE kind
               WHEN 'enum' THEN ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid
                                      ORDER BY enumsortorder)
               WHEN 'domain' THEN ARRAY(SELECT md5(pg_get_constraintdef(oid)) FROM pg_constraint
                                        WHERE contypid = t.oid AND contype = 'c'
                                        UNION SELECT 'NOT NULL' WHERE typnotnull ORDER BY 1)
               ELSE fields.names
           END AS words,
           CASE kind
               WHEN 'domain' THEN ARRAY[[typbasetype::bigint, typtypmod]]
               WHEN 'array' THEN ARRAY[[typelem::bigint, typmod]]
               WHEN 'composite' THEN fields.types
               ELSE ARRAY(SELECT ARRAY[rngsubtype::bigint, -1] FROM pg_range r WHERE kind <> 'base'
                          AND t.oid::text IN (rngtypid::text, to_jsonb(r) ->> 'rngmultitypid'))
           END AS parts
    FROM unnest(%s::oid[], %s::int[]) AS wanted (oid, typmod) JOIN pg_type t USING (oid),
    LATERAL (SELECT CASE
        WHEN EXISTS (SELECT FROM pg_type e WHERE e.oid = t.typelem AND e.typarray = t.oid)
            THEN 'array'
        WHEN typnamespace = 'pg_catalog'::regnamespace THEN 'base'
        ELSE CASE typtype WHEN 'd' THEN 'domain' WHEN 'e' THEN 'enum' WHEN 'c' THEN 'composite'
                          WHEN 'r' THEN 'range' WHEN 'm' THEN 'multirange' ELSE 'base' END
        END) AS k (kind),
    LATERAL (SELECT array_agg(attname::text ORDER BY attnum),
                    array_agg(ARRAY[atttypid::bigint, atttypmod] ORDER BY attnum)
             FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped
            ) AS fields (names, types)
"""


class Shape(NamedTuple):
    """A type's structure. Only a base type is known by its name."""

    kind: str  # base, money, array, domain, enum, composite, range or multirange
    # A base type's name, an enum's labels, a composite's field names, a domain's constraints, or
    # the decimal places of money.
    words: tuple[str, ...] = ()
    parts: tuple["Shape", ...] = ()

    def __str__(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> "Shape":
        def shape(kind: str, words: list[str], parts: list[Any]) -> Shape:
            return cls(kind, tuple(words), tuple(shape(*part) for part in parts))

        return shape(*json.loads(text))

    @classmethod
    def named(cls, name: str) -> "Shape":
        """A base type, or an array of one."""
        base = cls("base", (name.removesuffix("[]"),))
        return cls("array", parts=(base,)) if name.endswith("[]") else base

    @property
    def is_named(self) -> bool:
        """Whether its name says all, as that of a built-in type or an extension's does."""
        return self.kind == "base" or (self.kind == "array" and self.parts[0].kind == "base")


def may_differ(oid: int) -> bool:
    """Whether another database may mean something else by this type's name."""
    return oid >= _FIRST_USER_OID or oid in (oids.MONEY, _MONEY_ARRAY)


def read(connection: Connection, types: Collection[TypeRef]) -> dict[TypeRef, Shape]:
    rows: dict[TypeRef, Any] = {}
    wanted = set(types)
    while wanted:
        found = connection.execute(_TYPES, list(map(list, zip(*wanted, strict=True)))).fetchall()
        rows.update(((row.oid, row.typmod), row) for row in found)
        wanted = {tuple(part) for row in found for part in row.parts or ()} - rows.keys()

    def shape(oid: int, typmod: int) -> Shape:
        row = rows[oid, typmod]
        if oid == oids.MONEY:
            return Shape("money", (str(money_places(connection)),))
        words = [row.name] if row.kind == "base" else row.words or ()
        return Shape(row.kind, tuple(words), tuple(shape(*part) for part in row.parts or ()))

    return {each: shape(*each) for each in types}


def money_places(connection: Connection) -> int:
    """By the `lc_monetary` that the role has, and not by the one that connections fix."""
    with connection.transaction(force_rollback=True):
        connection.execute("SET LOCAL lc_monetary TO DEFAULT")
        return int(scalar(connection, "SELECT scale(0::money::numeric)"))
