"""The log's half of a `proof`, which a job works out."""

from dataclasses import dataclass

import pyarrow as pa

from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import BasePart
from airflow_provider_pglogical.postgres import checksums
from airflow_provider_pglogical.postgres.checksums import Checksum


@dataclass(frozen=True)
class LoggedRows:
    """The rows that the log had at a gap for some leaves, under the numbers that follow the gap."""

    table: str
    leaves: tuple[int, ...]  # one, unless the log cannot tell them apart
    parts: tuple[BasePart, ...]
    checksum: Checksum


def column_names(table: Definition) -> tuple[list[str], list[str]]:
    """The columns that the log has in clear, and those that it has hashed, by name."""
    names = sorted(column.name for column in table.mirrored)
    hashed = {column.name for column in table.mirrored if column.hashed}
    return [name for name in names if name not in hashed], sorted(hashed)


def checksum(table: Definition, rows: pa.RecordBatch, salt: str) -> Checksum:
    """Where some columns are hashed, the server sends one hash in place of all the others."""
    clear, hashed = ([rows[name] for name in names] for names in column_names(table))
    columns = [checksums.hashes(clear, len(rows), salt), *hashed] if hashed else clear
    return checksums.of_columns(columns, len(rows), salt)
