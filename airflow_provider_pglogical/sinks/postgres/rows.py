"""Staged edits as a relation, for the statements that need more than COPY can do."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.sinks.postgres import copying, packing
from airflow_provider_pglogical.sinks.postgres.packing import Packing
from airflow_provider_pglogical.sinks.postgres.staging import Staged, new_name

REMOVED = "removed"  # a column that tells the rows of `Edit.remove` from those of `Edit.add`
LISTED_BYTES = 4 << 20  # so much is spelt out in each statement, and needs no table


@dataclass(frozen=True)
class Rows:
    """Rows of text. `source` is for a FROM clause, and has the alias `s`."""

    source: str
    packing: Packing = field(default_factory=lambda: Packing({}))

    def column(self, name: str) -> str:
        return f"s.{self.packing.column(name)}"


def removed_keys(batch: pa.RecordBatch) -> Rows:
    """Their number is hidden from the planner, which would scan the table for each large batch."""
    arrays = {name: f"(SELECT {packing.array(batch[name])})" for name in batch.schema.names}
    return Rows(f"(SELECT *, true AS {REMOVED} FROM {_unnested(arrays)}) s")


@contextlib.contextmanager
def relation(
    connection: Connection, staged: Staged, batch_id: str, keys: Collection[str] = ()
) -> Iterator[Rows]:
    """Use it in a transaction, which drops its table after an error."""
    if staged.size <= LISTED_BYTES and (listed := _listed(connection, staged)):
        yield listed
        return
    table, packed = new_name(batch_id), Packing.of(staged.columns, keys)
    types = packed.types(dict.fromkeys(staged.columns, "text"))
    columns = ", ".join(f"{name} {kind}" for name, kind in types.items())
    connection.execute(f"CREATE UNLOGGED TABLE {table} ({REMOVED} boolean, {columns})")
    for batch in map(packed.pack, _marked(connection, staged)):
        copying.send(connection, table, batch.schema.names, copying.as_csv(batch))
    yield Rows(f"{table} s", packed)
    connection.execute(f"DROP TABLE {table}")


def _listed(connection: Connection, staged: Staged) -> Rows | None:
    """None if a value is not UTF-8, which is for the server to refuse."""
    types = dict.fromkeys(staged.columns, pa.string()) | {REMOVED: pa.bool_()}
    tables = [pa.schema(types).empty_table(), *map(pa.table, _marked(connection, staged))]
    table = pa.concat_tables(tables, promote_options="permissive")
    try:
        table.validate(full=True)
    except pa.ArrowInvalid:
        return None
    arrays = {name: packing.array(table[name].combine_chunks()) for name in types}
    return Rows(_unnested(arrays | {REMOVED: f"{arrays[REMOVED]}::boolean[]"}))


def _marked(connection: Connection, staged: Staged) -> Iterator[pa.RecordBatch]:
    for removed in (True, False):
        for batch in staged.batches(connection, removed=removed):
            yield batch.append_column(REMOVED, pa.repeat(removed, len(batch)))


def _unnested(arrays: Mapping[str, str]) -> str:
    return f"unnest({', '.join(arrays.values())}) AS s ({', '.join(arrays)})"
