"""Read a table's rows for the kernel, as the log would have them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import pyarrow as pa
from psycopg import sql

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.kernel.edit import DivergedError, Lookup, Reader, StoredRows
from airflow_provider_pglogical.kernel.values import lake_types
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import Connection, one_snapshot, raw_encoding
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.sinks.postgres import packing, references
from airflow_provider_pglogical.sinks.postgres.columns import Column
from airflow_provider_pglogical.sinks.postgres.pool import Pool, prepared
from airflow_provider_pglogical.sinks.postgres.target import Target

_ROW_BYTES = 100  # a guess, for a table without statistics
_WITH_PARTITIONS = """
    oid = ANY(%(t)s::oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(%(t)s::oid)))
"""
_SIZE = f"""
    SELECT sum(greatest(reltuples, 0) * (relkind <> 'p')::int)::bigint AS count,
           sum(pg_table_size(oid))::bigint AS size
    FROM pg_class WHERE {_WITH_PARTITIONS}
"""
# A table that was rewritten after a snapshot has its rows elsewhere, or looks empty.
_REWRITTEN = f"""
    SELECT 1 FROM pg_class WHERE {_WITH_PARTITIONS} AND relfilenode <> pg_relation_filenode(oid)
"""


def stored_rows(pool: Pool, snapshot: str, target: Target, layout: Layout) -> StoredRows:
    """The rows in an exported snapshot, in which the table has this layout.

    A column that was renamed by hand, ahead of the source, is found by its name in the target's.
    """
    connection, new_names = target.connection, {f.attnum: f.name for f in target.layout.fields}
    columns = {
        field.name: column
        for field in layout.fields
        for name in (new_names.get(field.attnum, ""), field.name)
        if (column := target.columns.get(name))
    }
    count, size = prepared(connection, _SIZE, {"t": target.oid}).fetchall()[0]
    ranges = copy.block_ranges(connection, target.oid) if size > copy.RANGE_BYTES else ["true"]
    table = _Table(pool, snapshot, target.oid, target.rows, layout, columns, ranges)
    return StoredRows(table.scan, count or size // _ROW_BYTES, size)


@dataclass(frozen=True)
class _Table:
    pool: Pool
    snapshot: str
    oid: int
    rows: str
    layout: Layout
    columns: Mapping[str, Column]  # by their names in the layout
    ranges: list[str]

    @cached_property
    def _fields(self) -> dict[str, Field]:
        return {field.name: field for field in self.layout.fields}

    def scan(self, lookup: Lookup) -> list[Reader]:
        keys = lookup.keys.column_names if lookup.keys is not None else []
        for name in (*lookup.columns, *lookup.tested, *keys):
            if name not in self.columns:
                raise DivergedError(f"{self.layout.target} lacks column {quote(name)}.")
        wanted = "true"
        if lookup.null_column and lookup.null_column in self.columns:
            wanted = f"{self.columns[lookup.null_column].sql} IS NULL"
        for name, values in lookup.within.items():
            wanted += f" AND {self.columns[name].sql} = ANY({packing.array(pa.array(values))})"
        # A key that names an object which the target still lacks could not be parsed.
        if keys and not any(references.is_reference(self.columns[k].base_type) for k in keys):
            condition = f"{wanted} AND {self._has_key(lookup.keys)}"
            return [partial(self._read, Lookup(lookup.columns), condition)]
        ranges = ["true"] if lookup.within else self.ranges  # an index finds a member's rows
        return [partial(self._read, lookup, f"{wanted} AND {each}") for each in ranges]

    def _has_key(self, keys: pa.Table) -> str:
        """A condition that the index of the table's key serves."""
        aliases = {name: f"k{index}" for index, name in enumerate(keys.column_names)}
        equal = (
            self.columns[n].equals(f"k.{alias}", self._fields[n]) for n, alias in aliases.items()
        )
        arrays = (packing.array(column.combine_chunks()) for column in keys.columns)
        return f"""EXISTS (
            SELECT FROM unnest({", ".join(arrays)}) AS k ({", ".join(aliases.values())})
            WHERE {" AND ".join(equal)})"""

    def _read(self, lookup: Lookup, condition: str) -> Iterator[pa.RecordBatch]:
        with self.pool.connection() as connection, one_snapshot(connection, self.snapshot):
            connection.execute("SET LOCAL client_encoding = %s", [raw_encoding(connection)])
            if not set(lookup.columns) <= set(lookup.tested):
                condition = self._narrowed(connection, lookup, condition)
            yield from self._select(connection, self._values(lookup.columns), condition)
            if prepared(connection, _REWRITTEN, {"t": self.oid}).fetchall():
                raise TransientError(
                    f"{self.layout.target} was rewritten meanwhile, as by VACUUM FULL. Retry."
                )

    def _narrowed(self, connection: Connection, lookup: Lookup, condition: str) -> str:
        """A condition on the places of the matching rows, so that no other row is printed whole."""
        if lookup.matches is None:
            return condition
        places: set[str] = set()  # the partitions of a table have the same ones
        values = self._values(lookup.tested) | {"": "ctid"}
        for batch in self._select(connection, values, condition):
            matching = lookup.matches(batch.select(lookup.tested))
            places.update(batch[""].filter(matching).to_pylist())
        listed = sql.Literal(list(places)).as_string()
        return f"{condition} AND ctid IN (SELECT unnest({listed}::tid[]))"

    def _values(self, names: Sequence[str]) -> dict[str, str]:
        return {name: self.columns[name].as_logged(self._fields[name]) for name in names}

    def _select(
        self, connection: Connection, values: Mapping[str, str], condition: str
    ) -> Iterator[pa.RecordBatch]:
        query = f"SELECT {', '.join(values.values())} FROM {self.rows} t WHERE {condition}"
        for batch in copy.text_rows(connection, query, list(values)):
            yield pa.record_batch(
                [lake_types.untyped(c).values for c in batch.columns], list(values)
            )
