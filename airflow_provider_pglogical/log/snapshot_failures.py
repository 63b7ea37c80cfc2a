"""Why a continuous run cannot copy some tables, for `status`. Its task fails only as it ends."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.log.log import Log

_PATH = f"runs/{serialization.digest(['snapshot failures'])}.json"
_TERM = timedelta(minutes=15)  # a run that is alive tries again far sooner


@dataclass(frozen=True)
class SnapshotFailures:
    """What the last try came to, by table."""

    at: datetime
    causes: dict[str, str]


def record(log: Log, causes: Mapping[str, str]) -> None:
    if causes:
        log.put(_PATH, SnapshotFailures(datetime.now(UTC), dict(causes)))
    else:
        log.store.delete([_PATH])


def read(log: Log) -> dict[str, str]:
    found = log.read_replaceable(SnapshotFailures, _PATH)
    return found.causes if found and datetime.now(UTC) - found.at < _TERM else {}
