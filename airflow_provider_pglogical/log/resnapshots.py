"""Requests for new bases. Each stays in the log until it is met, so a retry goes on with it."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from airflow_provider_pglogical import clock
from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.table_log import table_logs
from airflow_provider_pglogical.protocol.lsn import Position

logger = logging.getLogger(__name__)

ALL = "*"  # in place of tables' names


@dataclass(frozen=True)
class Resnapshot:
    """A request for new bases. After a day without a try, the same request counts as a new one."""

    tried_at: datetime
    replaced: dict[str, Position]  # by table: the snapshot that it had at the first try


def record(log: Log, names: set[str]) -> Resnapshot:
    """Begin a request. Every base from now on counts towards it, whichever run takes that."""
    tables = _tables(log, names)
    bases = (each.newest_base for name, each in table_logs(log).items() if name in tables)
    replaced = {base.definition.name: base.snapshot_position for base in bases if base}
    log.put(_path(names), request := Resnapshot(datetime.now(UTC), replaced))
    return request


@contextlib.contextmanager
def unfinished(log: Log, names: set[str]) -> Iterator[set[str]]:
    """Give those of these tables that no earlier try of the same request has copied."""
    if not (tables := _tables(log, names)):
        yield tables
        return
    path = _path(names)
    request = log.read_replaceable(Resnapshot, path)
    if request is None or not clock.within_a_day(request.tried_at):
        request = record(log, names)
    if finished := tables & _copied(log, request):
        logger.warning(
            "An earlier try of this resnapshot has copied %s, so it goes on with the others. To "
            "copy one of those again, ask for it alone.",
            ", ".join(sorted(finished)),
        )
    log.put(path, replace(request, tried_at=datetime.now(UTC)))
    interrupted = False
    try:
        yield tables - finished
    except KeyboardInterrupt:  # as after a kill, the next try goes on with what is left to do
        interrupted = True
        raise
    finally:
        if not interrupted and tables <= _copied(log, request):
            log.store.delete([path])
        else:
            log.put(path, replace(request, tried_at=datetime.now(UTC)))


def _tables(log: Log, names: set[str]) -> set[str]:
    return set(log.head().tables) if ALL in names else names


def _path(names: set[str]) -> str:
    return f"runs/{serialization.digest(['resnapshot', sorted(names)])}.json"


def _copied(log: Log, request: Resnapshot) -> set[str]:
    return {
        name
        for name, table_log in table_logs(log).items()
        if (base := table_log.newest_base)
        and not table_log.needs_snapshot
        and base.snapshot_position != request.replaced.get(name)
    }
