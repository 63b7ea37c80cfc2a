"""Delete what a pipeline created."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from airflow_provider_pglogical.bound_pipeline import BoundPipeline, open_log
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log.documents import DamagedError
from airflow_provider_pglogical.log.formats import Identity
from airflow_provider_pglogical.log.log import IDENTITY, Log
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.source import continuity, slot, table_reader

logger = logging.getLogger(__name__)

_ASSUMED = "assumed"  # the id of an identity that is taken from the declaration


def droppable(bound: BoundPipeline) -> list[str]:
    """What `drop` would delete."""
    with bound.source.connect() as connection:
        return [what for what, _ in _creations(bound, connection)]


def drop(bound: BoundPipeline) -> list[str]:
    """Delete what the pipeline created. Sink tables stay."""
    dropped = []
    with slot.exclusively(bound.source, bound.pipeline.slot) as connection:
        for what, delete in _creations(bound, connection):
            delete()
            logger.info("Deleted %s", what)
            dropped.append(what)
    return dropped


def _creations(
    bound: BoundPipeline, connection: Connection
) -> Iterator[tuple[str, Callable[[], None]]]:
    """What the pipeline made, and how to delete it. The log is last: it says what is ours."""
    pipeline, log = bound.pipeline, _open(bound)
    if (identity := log.find_identity()) is None:
        return
    head = None
    with contextlib.suppress(DamagedError):
        head = log.find_head()
    if head:
        source = continuity.identify(bound.source, pipeline.slot)
        if not source.same_database(head.source):
            raise PglogicalError(
                f"Connection {pipeline.conn_id!r} leads to {source}, but the log was captured "
                f"from {head.source}. Correct the connection, or delete the log by hand."
            )
    if slot.read(connection, identity.slot):
        if identity.owns_slot:
            yield f"slot {identity.slot}", partial(slot.drop, connection, identity.slot)
        else:
            logger.warning("Slot %s was adopted, so it stays, and retains WAL.", identity.slot)
    # The pipeline may have gone over to a DBA's publication since it made its own.
    publisher = table_reader.publisher(
        connection, replace(pipeline, plugin=type(pipeline.plugin)()), log
    )
    for name in sorted(publisher.present()):
        if identity.owns_publication:
            yield f"{publisher.noun} {name}", partial(publisher.drop, name, identity)
        elif identity.id == _ASSUMED:
            logger.warning(
                "The %s %s stays, since the damaged log cannot show who made it. If the pipeline "
                "did, drop it before the next run, which would take it for a DBA's.",
                publisher.noun,
                name,
            )

    yield f"the log at {log.store.uri}", log.delete


class _Salvaged(Log):
    """A log whose `log.json` cannot be read, with what stands in for that."""

    def __init__(self, store: Store, identity: Identity) -> None:
        super().__init__(store)
        self._stand_in = identity

    def find_identity(self) -> Identity:
        return self._stand_in


def _open(bound: BoundPipeline) -> Log:
    """The pipeline's log, even if its `log.json` is damaged."""
    with contextlib.suppress(DamagedError):
        return bound.log
    pipeline = bound.pipeline
    log = open_log(pipeline.log_uri, pipeline.storage_conn_id, bound.connections)
    if copy := log.identity_copy():
        return bound.own(_Salvaged(log.store, copy))
    if not log.list("segments"):
        raise PglogicalError(
            f"{log.store.uri}/{IDENTITY} cannot be read, and no log is beside it, so it may be "
            "someone else's file. Give the log a folder of its own, or delete that file."
        )
    assumed = Identity(
        _ASSUMED,
        pipeline.name,
        pipeline.slot,
        pipeline.plugin.kind,
        datetime.now(UTC),
        owns_slot=not pipeline.adopt_slot,
        owns_publication=False,
    )
    return _Salvaged(log.store, assumed)
