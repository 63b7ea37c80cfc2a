"""What waits in a slot, seen without consuming it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime

from airflow_provider_pglogical.config.pipeline import PgLogical, PgOutput
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.postgres.connection import Database
from airflow_provider_pglogical.protocol.framer import FramedChunk
from airflow_provider_pglogical.protocol.messages import to_datetime
from airflow_provider_pglogical.protocol.startup import Agreement
from airflow_provider_pglogical.protocol.window import Window
from airflow_provider_pglogical.source import negotiation, slot
from airflow_provider_pglogical.source.window_reader import WindowReader


@dataclass(frozen=True)
class Backlog:
    """The changes that wait in a slot, to be looked at without consuming them."""

    database: Database
    slot: slot.Slot
    agreement: Agreement

    def chunks(
        self, max_bytes: int | None = None, last: Agreement | None = None
    ) -> Iterator[FramedChunk]:
        """`last` is the agreement of the last capture, if that is known."""
        start = self.slot.confirmed_lsn
        window = Window(start, min(self.slot.wal_end, start + (max_bytes or self.slot.wal_end)))
        if window.start < window.end:
            new = self.agreement.publications_new_since(last)
            reader = WindowReader(self.agreement, window, new_publications=new)
            yield from reader.read_copy(self.database, self.slot.name)

    def count(self, enough: int) -> tuple[int, datetime | None]:
        """How many changes wait, counting no further than needed, and when the first committed."""
        count, times = 0, []
        for chunk in self.chunks():
            count += len(chunk.changes)
            times.append(to_datetime(chunk.changes["commit_time"][0].as_py()))
            # Chunks go by relation, so the first change may be in any of those that came together.
            if count >= enough and count > chunk.changes["ordinal"][-1].as_py():
                break
        return count, min(times, default=None)


def find(
    database: Database,
    name: str,
    slot_name: str,
    plugin: PgOutput | PgLogical,
    messages: bool = False,
) -> Backlog:
    plain = replace(plugin, binary=False)
    if isinstance(plain, PgOutput):
        plain = replace(plain, streaming=False, two_phase=False, messages=messages)
    with database.connect() as connection:
        own = slot.read(connection, slot_name)
        if own is None or own.lost:
            raise PglogicalError(
                f"Slot {slot_name} is {'lost' if own else 'missing'}, and a working one is "
                "needed. `airflow pglogical check FILE` says what to do."
            )
        return Backlog(database, own, negotiation.propose(connection, name, plain, ()))
