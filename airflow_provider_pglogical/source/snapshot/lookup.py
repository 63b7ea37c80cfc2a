"""Read a table's rows by their keys, as the log spells those."""

from collections.abc import Sequence
from dataclasses import dataclass

import psycopg

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.postgres.connection import Connection, literal, raw_encoding
from airflow_provider_pglogical.protocol.identifiers import quote

# The index's own operators and collations, or the server could not use it. A type that names
# objects, like regclass, cannot read the name of one that is gone.
_COLUMNS = """
    SELECT attnum, format_type(t.oid, -1) AS type, t.typname LIKE 'reg%%' AS names_objects,
           format('OPERATOR(%%s.%%s)', oprnamespace::regnamespace, oprname) AS equals,
           (SELECT format('COLLATE %%s.%%I', collnamespace::regnamespace, collname)
            FROM pg_collation WHERE oid = collation_oid) AS collated
    FROM pg_index, unnest(indkey::int2[], indclass::oid[], indcollation::oid[])
        AS key (number, class, collation_oid)
    JOIN pg_attribute ON attnum = number
    JOIN pg_type declared ON declared.oid = atttypid
    JOIN pg_type t ON t.oid = coalesce(nullif(declared.typbasetype, 0), atttypid)
    JOIN pg_opclass c ON c.oid = class
    JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype, amopstrategy)
                  = (opcfamily, opcintype, opcintype, 3)
    JOIN pg_operator o ON o.oid = amopopr
    WHERE indexrelid = %s AND attrelid = indrelid
"""


@dataclass(frozen=True)
class Lookup:
    """The SQL that finds rows by key. A key is its columns' texts, joined by NUL."""

    condition: str
    encoding: str

    def query(self, select: str, keys: Sequence[bytes]) -> str:
        """`select` ends in a WHERE clause. No row comes twice, if the keys are distinct."""
        columns = list(zip(*(key.split(b"\0") for key in keys), strict=True))
        arrays = (
            f"string_to_array({literal(','.join('x' + text.hex() for text in column))}, ',')"
            for column in columns
        )
        names = [f"key_{index}" for index in range(len(columns))]
        texts = (
            f"convert_from(decode(substr({name}, 2), 'hex'), {literal(self.encoding)}) AS {name}"
            for name in names
        )
        return (
            f"SELECT found.* FROM (SELECT {', '.join(texts)} FROM unnest({', '.join(arrays)})"
            f' AS hex ({", ".join(names)}) OFFSET 0) "wanted key",'
            f" LATERAL ({select} AND {self.condition} OFFSET 0) found"
        )


def prepare(connection: Connection, table: Definition) -> Lookup | None:
    """None if the table has no key, or one that is hashed or that this role cannot look up."""
    if any(table.by_attnum[attnum].hashed for attnum in table.key):
        return None
    rows = connection.execute(_COLUMNS, table.key_objects[:1] or [0]).fetchall()
    columns = {row.attnum: row for row in rows if not row.names_objects}
    if not (table.key and table.leaves) or columns.keys() != set(table.key):
        return None
    conditions = []
    for index, attnum in enumerate(table.key):
        name, text = quote(table.by_attnum[attnum].name), f'"wanted key".key_{index}'
        row = columns[attnum]
        conditions.append(f"{name} {row.equals} (CAST({text} AS {row.type}) {row.collated or ''})")
        # Equal values may be spelt differently, as 1.0 and 1.00 are. To the log, those differ.
        conditions.append(f"format('%s', {name}) = {text} COLLATE \"C\"")
    return Lookup(" AND ".join(conditions), raw_encoding(connection))


def is_possible(connection: Connection, table: Definition) -> bool:
    """Have the server parse the query, for which it needs the schemas of the key's types."""
    if (lookup := prepare(connection, table)) is None:
        return False
    select = f"SELECT 1 FROM ONLY {TableName.parse(table.leaves[0].name).sql} WHERE false"
    try:
        connection.execute(lookup.query(select, [b"\0" * (len(table.key) - 1)]) + " LIMIT 0")
    except (psycopg.errors.LockNotAvailable, psycopg.errors.UndefinedTable):
        return True  # which says nothing of the key, and its reader will find too
    except psycopg.ProgrammingError:
        return False
    return True
