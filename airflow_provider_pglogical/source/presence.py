"""Ask the source how it spells some values, and which of its published rows have them."""

from collections.abc import Collection, Iterator, Sequence

import psycopg
import pyarrow as pa
from psycopg import sql

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import Connection, scalar
from airflow_provider_pglogical.protocol import oids
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.source.snapshot.copying import published_rows

_FIRST_USER_OID = 16384
_INDEXED = {oids.INT2, oids.INT4, oids.INT8, oids.NUMERIC, oids.UUID, oids.TEXT, oids.VARCHAR}


def spelt(connection: Connection, column: Column, values: Sequence[str]) -> list[str]:
    """As a column prints these values: 7 for 007. An extension's type takes them as they are."""
    if column.is_array or column.base_oid >= _FIRST_USER_OID:
        return list(values)
    value = f"CAST(v AS {_type(connection, column)})"
    if column.base_oid in (oids.NUMERIC, oids.BPCHAR):  # padded, but neither rounded nor cut
        fitted = f"CAST(v AS {_type(connection, column, column.typmod)})"
        value = f"CASE WHEN {fitted} = {value} THEN {fitted} ELSE {value} END"
    query = f"SELECT ARRAY(SELECT format('%%s', {value}) FROM unnest(%s::text[]) v)"

    def printed(first: int, some: Sequence[str]) -> list[str]:
        """The server's error would quote the value, so halving finds its number."""
        try:
            return list(scalar(connection, query, list(some)))
        except psycopg.DataError:
            if half := len(some) // 2:
                return printed(first, some[:half]) + printed(first + half, some[half:])
        raise ConfigurationError(
            f"Value {first} of {len(values)} is none that column {column.name!r} can have, which "
            f"is {_type(connection, column, column.typmod)}. Correct it, or name another column."
        )

    return printed(1, values)


def rows(
    connection: Connection,
    table: Definition,
    attnums: Collection[int],
    among: Sequence[tuple[Column, Collection[str] | None]],
) -> Iterator[pa.RecordBatch]:
    """These columns of the rows that a snapshot would copy, named by attnum.

    It may leave out rows that have none of the texts `among` any column. None stands for any text.
    """
    columns = [table.by_attnum[attnum] for attnum in attnums]
    wanted = " OR ".join(_has(connection, column, texts) for column, texts in among)
    for leaf in table.leaves:
        query = (
            f"SELECT {', '.join(quote(column.name) for column in columns)}"
            f" FROM ONLY {TableName.parse(leaf.name).sql}"
            f" WHERE ({published_rows(connection, leaf)}) AND ({wanted})"
        )
        yield from copy.text_rows(connection, query, [str(each.attnum) for each in columns])


def _has(connection: Connection, column: Column, texts: Collection[str] | None) -> str:
    if texts is None:
        return "true"
    name, listed = quote(column.name), sql.Literal(sorted(texts)).as_string(connection)
    if column.base_oid in _INDEXED and not column.is_array and "" not in texts:
        kind = _type(connection, column)
        return f"CAST({name} AS {kind}) = ANY(CAST({listed} AS {kind}[]))"
    lowered = f"SELECT lower(v) FROM unnest({listed}::text[]) v"  # for citext
    return f"lower(format('%s', {name})) IN ({lowered})"


def _type(connection: Connection, column: Column, typmod: int = -1) -> str:
    return str(scalar(connection, "SELECT format_type(%s, %s)", column.base_oid, typmod))
