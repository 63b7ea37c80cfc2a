"""Rows of the system catalogs. These queries lock no user table, so DDL cannot hold them up."""

import codecs
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from psycopg.rows import args_row, tuple_row

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.log.currency import SAMPLE, Currency
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.postgres import type_shapes
from airflow_provider_pglogical.postgres.connection import Connection, major, scalar
from airflow_provider_pglogical.protocol import oids


class Class(NamedTuple):
    """A table, or a member of its tree of partitions."""

    root: int
    oid: int
    parent: int
    attachment: str
    schema: str
    table: str
    namespace: int
    kind: str
    logged: bool
    identity: str
    filenode: int
    toast_oid: int
    last_attnum: int
    name_version: str  # its row type is renamed and moved with it, and otherwise left alone
    version: str
    truncated: bool
    schema_version: str  # changes when it is moved, but not with its name or owner

    @property
    def name(self) -> TableName:
        return TableName(self.schema, self.table)


class Relative(NamedTuple):
    """A table that inherits or is inherited from, which is not the same as partitioning."""

    oid: int
    name: TableName


class CatalogColumn(NamedTuple):
    """A column of a table or of a partition, as `pg_attribute` has it."""

    relation: int
    attnum: int
    name: str
    type_oid: int
    typmod: int
    type_sql: str
    generated: str
    not_null: bool  # in its old rows too, unlike under NOT NULL NOT VALID
    version: str
    missing: str | None
    original: bool  # unchanged since CREATE TABLE; attaching a partition changes every column


class Index(NamedTuple):
    """A unique index that is checked at once and has only plain columns."""

    relation: int
    oid: int
    is_primary: bool
    is_identity: bool
    attnums: list[int]
    constraint: int | None  # unlike the index, it keeps its OID through REINDEX CONCURRENTLY


_CLASSES = """
    WITH RECURSIVE tree (root, oid, parent, attachment) AS (
        SELECT oid, oid, 0::oid, '' FROM unnest(%s::oid[]) oid
        UNION ALL
        SELECT root, inhrelid, inhparent, attachment || ' ' || i.xmin
        FROM tree JOIN pg_inherits i ON inhparent = tree.oid
        JOIN pg_class c ON c.oid = inhrelid AND relispartition
        -- After an interrupted DETACH CONCURRENTLY (14+), queries no longer see that partition.
        WHERE (to_jsonb(i) -> 'inhdetachpending')::bool IS NOT TRUE
    )
    SELECT tree.*, nspname, relname, relnamespace, relkind, relpersistence = 'p',
           relreplident, relfilenode, reltoastrelid, relnatts, t.xmin::text, c.xmin::text,
           -- TRUNCATE numbers the new files in a row. Other rewrites make a row type in between.
           EXISTS (SELECT FROM pg_class part
                   WHERE part.oid = ANY(c.reltoastrelid || ARRAY(SELECT indexrelid FROM pg_index
                                                                 WHERE indrelid = c.oid))
                     AND part.relfilenode::bigint = c.relfilenode::bigint + 1),
           coalesce((SELECT d.xmin FROM pg_depend d
                     WHERE (classid, objid, objsubid) = (c.tableoid, c.oid, 0)
                       AND refclassid = n.tableoid), t.xmin)::text
    FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
    JOIN pg_type t ON t.oid = reltype
    ORDER BY c.oid
"""
_PARENTS = """
    SELECT c.oid, cn.nspname, c.relname, p.oid, pn.nspname, p.relname
    FROM pg_inherits
    JOIN pg_class c ON c.oid = inhrelid JOIN pg_namespace cn ON cn.oid = c.relnamespace
    JOIN pg_class p ON p.oid = inhparent JOIN pg_namespace pn ON pn.oid = p.relnamespace
    WHERE NOT c.relispartition AND c.relpersistence <> 't' ORDER BY inhseqno
"""
CHUNKS_SCHEMA = "_timescaledb_internal"  # its tables inherit from hypertables
_LISTS_HYPERTABLES = """
    SELECT has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE (nspname, relname) = ('_timescaledb_catalog', 'hypertable')
"""
_ATTRIBUTES = """
    SELECT a.attrelid, a.attnum, a.attname, a.atttypid, a.atttypmod,
           format_type(a.atttypid, a.atttypmod), a.attgenerated,
           a.attnotnull AND (a.attrelid, ARRAY[a.attnum]) NOT IN (
               SELECT conrelid, conkey FROM pg_constraint WHERE contype = 'n' AND NOT convalidated),
           a.xmin::text, array_to_string(a.attmissingval, ''),
           -- A statement that is under way or was rolled back leaves its own number in cmin.
           a.xmin = ctid.xmin AND a.cmin = ctid.cmin AND a.xmax = 0 AND ctid.xmax = 0
    FROM pg_attribute a JOIN pg_attribute ctid ON ctid.attrelid = a.attrelid AND ctid.attnum = -1
    WHERE a.attrelid = ANY(%s::oid[]) AND a.attnum > 0 AND NOT a.attisdropped
    ORDER BY a.attnum
"""
_INDEXES = """
    SELECT indrelid, indexrelid, indisprimary, indisreplident, indkey[0:indnkeyatts - 1]::int[],
           (SELECT oid FROM pg_constraint
            WHERE conrelid = indrelid AND conindid = indexrelid AND contype IN ('p', 'u'))
    FROM pg_index
    WHERE indrelid = ANY(%s::oid[]) AND indisunique AND indisvalid AND indimmediate
      AND indpred IS NULL AND indexprs IS NULL
    ORDER BY indisreplident DESC, indisprimary DESC, indexrelid
"""
# As bytes, since a comment that has no form in UTF-8 must not stop a capture.
_COMMENTS = """
    SELECT objoid, objsubid, convert_to(description, getdatabaseencoding()) FROM pg_description
    WHERE classoid = 'pg_class'::regclass AND objoid = ANY(%s::oid[])
"""
_TYPES = """
    SELECT oid, typtype, typbasetype, typtypmod, typrelid,
        (SELECT e.oid FROM pg_type e
         WHERE e.oid = t.typelem AND e.typarray = t.oid AND e.typdelim = ',') AS element,
        ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
              UNION SELECT rngsubtype FROM pg_range r
              WHERE t.oid::text IN (rngtypid::text, to_jsonb(r) ->> 'rngmultitypid')
              UNION VALUES (typbasetype), (typelem) EXCEPT SELECT 0::oid) AS parts,
        ARRAY(SELECT e.oid || '@' || e.xmin FROM pg_enum e WHERE enumtypid = t.oid
              UNION ALL
              SELECT t.oid || ':' || md5(string_agg(attnum || ' ' || atttypid, ',' ORDER BY attnum))
              FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 HAVING count(*) > 0
        ) AS versions,
        ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY oid) AS labels
    FROM pg_type t WHERE oid = ANY(%s::oid[])
"""


def inheritance(connection: Connection) -> dict[Relative, list[Relative]]:
    """Each table of the database that inherits from others, with its ancestors, nearest first."""
    parents = defaultdict(list)
    for row in connection.cursor(row_factory=tuple_row).execute(_PARENTS):
        child, parent = (Relative(oid, TableName(*name)) for oid, *name in (row[:3], row[3:]))
        parents[child].append(parent)

    def above(tables: list[Relative]) -> list[Relative]:
        nearest = list(dict.fromkeys(each for table in tables for each in parents.get(table, ())))
        return list(dict.fromkeys(nearest + above(nearest))) if nearest else []

    return {child: above([child]) for child in parents}


class Catalog:
    """The catalog rows that define some tables. Read it within one snapshot."""

    def __init__(self, connection: Connection, roots: Iterable[int]) -> None:
        self.major = major(connection)
        self.trees: dict[int, list[Class]] = _grouped(connection, Class, _CLASSES, list(roots))
        self.classes = {each.oid: each for tree in self.trees.values() for each in tree}
        members = list(self.classes)
        self.attributes: dict[int, list[CatalogColumn]] = _grouped(
            connection, CatalogColumn, _ATTRIBUTES, members
        )
        self.indexes: dict[int, list[Index]] = _grouped(connection, Index, _INDEXES, members)
        self._inheritance = inheritance(connection)
        codec = _codec(connection)
        self.comments: dict[tuple[int, int], str] = {  # by root and attnum, which is 0 for itself
            (oid, attnum): text.decode(codec, "replace")
            for oid, attnum, text in connection.execute(_COMMENTS, [list(self.trees)])
        }
        self.hypertables = {
            ancestors[0].name
            for child, ancestors in self._inheritance.items()
            if child.name.schema == CHUNKS_SCHEMA
        }
        if scalar(connection, _LISTS_HYPERTABLES):
            query = "SELECT schema_name, table_name FROM _timescaledb_catalog.hypertable"
            self.hypertables |= {TableName(*row) for row in connection.execute(query)}
        used = {(a.type_oid, a.typmod) for root in self.trees for a in self.attributes[root]}
        ambiguous = [each for each in used if type_shapes.may_differ(each[0])]
        self._shapes = type_shapes.read(connection, ambiguous)
        self._types: dict[int, Any] = {}
        wanted = {a.type_oid for attributes in self.attributes.values() for a in attributes}
        while wanted:
            rows = connection.execute(_TYPES, [list(wanted)]).fetchall()
            self._types.update((row.oid, row) for row in rows)
            wanted = {part for row in rows for part in row.parts} - self._types.keys()
        self._currency = currency(connection) if oids.MONEY in self._types else None

    @property
    def types(self) -> frozenset[int]:
        """The types of the columns, and those that they are made of."""
        return frozenset(self._types)

    @property
    def relations(self) -> frozenset[int]:
        """The tables, their partitions, and the relations that give composite types fields."""
        return frozenset(self.classes).union(row.typrelid for row in self._types.values())

    def column(self, attribute: CatalogColumn) -> Column:
        """A root's column, with its type seen through domains and arrays."""
        base, typmod, is_array = self._base_type(attribute.type_oid, attribute.typmod)
        shape = self._shapes.get((attribute.type_oid, attribute.typmod))
        return Column(
            attnum=attribute.attnum,
            name=attribute.name,
            type_oid=attribute.type_oid,
            type_sql=attribute.type_sql,
            base_oid=oids.TEXT if base.typtype == "e" else base.oid,
            typmod=typmod,
            is_array=is_array,
            version=attribute.version,
            type_versions=tuple(sorted(self._versions(base.oid))),
            labels=() if is_array else tuple(base.labels),
            comment=self.comments.get((attribute.relation, attribute.attnum)),
            currency=self._currency if base.oid == oids.MONEY else None,
            shape=str(shape) if shape and not shape.is_named else "",
        )

    def columns_of(self, index: Index) -> set[str]:
        return {a.name for a in self.attributes[index.relation] if a.attnum in index.attnums}

    def replica_identity(self, leaf: Class) -> set[str]:
        if leaf.identity == "f":
            return {attribute.name for attribute in self.attributes[leaf.oid]}
        for index in self.indexes[leaf.oid]:
            if {"d": index.is_primary, "i": index.is_identity}.get(leaf.identity):
                return self.columns_of(index)
        return set()

    def inherits_from(self, table: Class) -> dict[str, int]:
        """For `Definition.ancestors`."""
        ancestors = self._inheritance.get(Relative(table.oid, table.name), ())
        return {str(each.name): each.oid for each in ancestors}

    def ancestry(self, leaf: Class) -> list[Class]:
        """From a leaf up to its root."""
        return [leaf, *(self.ancestry(self.classes[leaf.parent]) if leaf.parent else ())]

    def _base_type(self, oid: int, typmod: int) -> tuple[Any, int, bool]:
        """Its row and its typmod, and whether the values are arrays of it."""
        row = self._types[oid]
        if row.typtype == "d":
            return self._base_type(row.typbasetype, row.typtypmod)
        if row.element:
            element, element_typmod, is_nested = self._base_type(row.element, typmod)
            if not is_nested:
                return element, element_typmod, True
        return row, typmod, False

    def _versions(self, oid: int) -> set[str]:
        row = self._types[oid]
        return set(row.versions).union(*map(self._versions, row.parts))


def currency(connection: Connection) -> Currency | None:
    """How the server would print money, had we not set `lc_monetary`. None if just the same."""
    with connection.transaction(force_rollback=True):
        connection.execute("SET LOCAL lc_monetary TO DEFAULT")
        samples = scalar(connection, "SELECT ARRAY[%s, %s]::money[]::text[]", SAMPLE, -SAMPLE)
    found = Currency.of_samples(*samples)
    return None if found == Currency() else found


def _codec(connection: Connection) -> str:
    """Python's name for the database's encoding. SQL_ASCII mostly holds UTF-8."""
    name = connection.info.parameter_status("server_encoding") or ""
    try:
        return codecs.lookup(name.replace("WIN", "cp").replace("KOI8", "koi8_")).name
    except LookupError:
        return "utf-8"


def _grouped(connection: Connection, kind: Any, query: str, keys: list[int]) -> dict[int, Any]:
    groups = defaultdict(list)
    for row in connection.cursor(row_factory=args_row(kind)).execute(query, [keys]):
        groups[row[0]].append(row)
    return groups
