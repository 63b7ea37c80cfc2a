"""Which changes to a sink's tables no asset event has told of yet.

Airflow keeps a task's events only if that task succeeds. So they are derived from the receipts,
by whichever task succeeds next, and count as sent only once it has.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.protocol.lsn import Position


@dataclass(frozen=True)
class Announcement:
    """What an asset event has told of a table."""

    position: Position
    commit: int
    totals: dict[str, int]


@dataclass(frozen=True)
class Announced:
    """The last announcement of each of a sink's tables."""

    tables: dict[str, Announcement] = field(default_factory=dict)


class News(NamedTuple):
    """What has happened to a table since its last announcement."""

    since: Position
    counts: Counter[str]  # without those of a job that died after its commit
    announcement: Announcement


def pending(log: Log, sink: Sink) -> dict[str, News]:
    receipt, announced, news = receipts.read(log, sink), _read(log, sink), {}
    for name, mark in receipt.watermarks.items():
        now = Announcement(mark.position, mark.commit, receipt.totals.get(name, {}))
        last = announced.get(name) or Announcement(log.segment(0).end, 0, {})
        if now != last:
            news[name] = News(last.position, Counter(now.totals) - Counter(last.totals), now)
    return news


def record(log: Log, sink: Sink, sent: Mapping[str, News]) -> None:
    """Two tasks may overwrite each other here, which only has a change announced again."""
    latest = {name: news.announcement for name, news in sent.items()}
    log.put(_path(sink), Announced(_read(log, sink) | latest))


def _read(log: Log, sink: Sink) -> dict[str, Announcement]:
    return (log.read_replaceable(Announced, _path(sink)) or Announced()).tables


def _path(sink: Sink) -> str:
    return f"announced/{sink.name}.json"
