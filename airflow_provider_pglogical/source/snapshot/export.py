"""An exported snapshot: one view of the source, at a known LSN, that many connections can share."""

import contextlib
import uuid
from collections.abc import Container, Iterator
from dataclasses import dataclass
from datetime import datetime

from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Source
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.postgres.connection import Database, one_snapshot, scalar
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.source import continuity, slot, table_reader
from airflow_provider_pglogical.source.snapshot.copying import incarnation

# A standby does not count what it replays.
_REPLACED_ROWS = """
    SELECT oid, pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid) AS replaced
    FROM unnest(%s::oid[]) oid
    WHERE current_setting('track_counts')::bool AND NOT pg_is_in_recovery()
"""


@dataclass(frozen=True)
class Export:
    """An exported snapshot. It holds exactly the transactions that committed before `position`."""

    name: str
    position: Position
    time: datetime  # by the source's clock
    definitions: dict[str, Definition]  # of the wanted tables that can be copied
    source: Source
    incarnation: str
    replaced: dict[int, int]  # by leaf: the rows that the server has counted as updated or deleted

    def replaced_rows(self, table: Definition) -> int | None:
        counts = [self.replaced.get(leaf.oid) for leaf in table.leaves]
        return None if None in counts else sum(filter(None, counts))


@contextlib.contextmanager
def exported(
    database: Database, pipeline: Pipeline, log: Log, names: Container[str], hash_key: str | None
) -> Iterator[Export]:
    """A temporary slot ties a snapshot to an LSN. It goes at once, so that it retains no WAL."""
    create = f"CREATE_REPLICATION_SLOT snapshot_{uuid.uuid4().hex} TEMPORARY LOGICAL pgoutput"
    epoch = log.head().end.epoch
    with database.connect() as holder, contextlib.ExitStack() as transaction:
        with database.connect(replication=True) as sender:
            source = continuity.source_of(sender, pipeline.slot)
            with slot.awaiting_writers(sender, holder, pipeline.snapshot_lock_timeout):
                temporary, lsn, name, _ = sender.execute(f"{create} EXPORT_SNAPSHOT").fetchall()[0]
            transaction.enter_context(one_snapshot(holder, name))
            sender.execute(f"DROP_REPLICATION_SLOT {temporary}")
        name = scalar(holder, "SELECT pg_export_snapshot()")
        cover = table_reader.publisher(holder, pipeline, log).cover()
        definitions = table_reader.read(holder, pipeline, log, cover, hash_key).definitions
        wanted = {n: table for n, table in definitions.items() if n in names and not table.problem}
        position, time = Position(epoch, LSN.parse(lsn)), slot.read_clocks(holder).source
        leaves = [leaf.oid for table in wanted.values() for leaf in table.leaves]
        replaced = dict(holder.execute(_REPLACED_ROWS, [leaves]).fetchall())
        yield Export(name, position, time, wanted, source, incarnation(holder), replaced)
