"""Leases, by which a job says that it is at some long work, so that others need not repeat it.

A lease only saves work. Two jobs may both believe that they hold one, as when its holder was
frozen for a while, and the sink's fence then lets just one of them commit.
"""

import contextlib
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from airflow_provider_pglogical import clock
from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.threads import meanwhile

TERM = timedelta(seconds=30)  # after which the lease of a job that has died is free
_RENEWALS_PER_TERM = 6


@dataclass(frozen=True)
class Lease:
    """Who holds a lease, and when it last said so."""

    holder: str
    renewed_at: datetime


class Leases:
    """One job's view of the leases on a sink's tables."""

    def __init__(self, log: Log, sink: str) -> None:
        self._log, self._sink, self._holder = log, sink, uuid.uuid4().hex

    def is_taken(self, name: str) -> bool:
        """Whether another job holds this lease, and is alive."""
        lease = self._log.read_replaceable(Lease, self._path(name))
        if lease is None or lease.holder == self._holder or clock.in_the_future(lease.renewed_at):
            return False
        return datetime.now(UTC) - lease.renewed_at < TERM

    @contextlib.contextmanager
    def holding(self, names: Collection[str]) -> Iterator[set[str]]:
        """Hold those of these leases that are free, and give the names of the others."""
        ours = {name for name in names if self._take(name)}

        def renew() -> None:
            with contextlib.suppress(TransientError):
                for name in ours:
                    self._take(name)

        term = TERM.total_seconds()
        try:
            with meanwhile(renew, every=term / _RENEWALS_PER_TERM, join=term):
                yield set(names) - ours
        finally:
            with contextlib.suppress(TransientError):  # they expire anyway
                self._log.store.delete(self._path(n) for n in ours if not self.is_taken(n))

    def _take(self, name: str) -> bool:
        lease = Lease(self._holder, datetime.now(UTC))
        if self._log.create(self._path(name), lease):
            return True
        if self.is_taken(name):
            return False
        self._log.put(self._path(name), lease)
        return True

    def _path(self, name: str) -> str:
        return f"runs/{serialization.digest(['lease', self._sink, name])}.json"
