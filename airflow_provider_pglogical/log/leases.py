"""Leases, by which a job says that it is at some long work, so that others need not repeat it.

A lease only saves work. Two jobs may both believe that they hold one, as when its holder was
frozen for a while, and the sink's fence then lets just one of them commit.
"""

import contextlib
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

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
    rank: tuple[datetime, ...] = ()  # of a `RunLease`, which the highest gets

    @property
    def is_alive(self) -> bool:
        age = datetime.now(UTC) - self.renewed_at
        return age < TERM and not clock.in_the_future(self.renewed_at)


class RunLease:
    """A continuous task's lease, which the same task of a later run takes over.

    Take it only when ready to work, since its last holder then stops.
    """

    def __init__(self, log: Log, name: str, run_at: datetime) -> None:
        self._log, self._path, self._holder = log, _path(name), uuid.uuid4().hex
        self._rank = run_at, datetime.now(UTC)  # so a retry takes over from a try that was killed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(TransientError):  # it expires anyway
            if (lease := self._read()) and lease.holder == self._holder:
                self._log.store.delete([self._path])

    def take(self) -> bool:
        """Take or renew the lease. False if a later task has it, and is alive."""
        lease, now = self._read(), datetime.now(UTC)
        if lease and lease.is_alive:
            if lease.rank > self._rank:
                return False
            if lease.holder == self._holder and now - lease.renewed_at < TERM / _RENEWALS_PER_TERM:
                return True
        self._log.put(self._path, Lease(self._holder, now, self._rank))
        return True

    def is_lost(self) -> bool:
        """Whether a later task has the lease, so that there is no need to get ready."""
        lease = self._read()
        return bool(lease and lease.is_alive and lease.rank > self._rank)

    def _read(self) -> Lease | None:
        return self._log.read_replaceable(Lease, self._path)


class Leases:
    """One job's view of the leases on a sink's tables."""

    def __init__(self, log: Log, sink: str) -> None:
        self._log, self._sink, self._holder = log, sink, uuid.uuid4().hex

    def is_taken(self, name: str) -> bool:
        """Whether another job holds this lease, and is alive."""
        lease = self._log.read_replaceable(Lease, self._path(name))
        return lease is not None and lease.holder != self._holder and lease.is_alive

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
        return _path(self._sink, name)


def _path(*names: str) -> str:
    return f"runs/{serialization.digest(['lease', *names])}.json"
