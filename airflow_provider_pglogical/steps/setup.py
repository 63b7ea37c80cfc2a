"""Check the server, publish the tables, and create the slot."""

import logging
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta

import psycopg

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.errors import GapError, PglogicalError, ProtocolError, raise_all
from airflow_provider_pglogical.log import resnapshots
from airflow_provider_pglogical.log.formats import Identity, Manifest
from airflow_provider_pglogical.log.log import IDENTITY
from airflow_provider_pglogical.plan import planner
from airflow_provider_pglogical.postgres.connection import (
    Connection,
    one_snapshot,
    set_lock_timeout,
)
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.source import (
    checks,
    continuity,
    generated_columns,
    manifest_builder,
    matching,
    slot,
    table_reader,
)
from airflow_provider_pglogical.source.checks import Findings
from airflow_provider_pglogical.source.problems import Problem
from airflow_provider_pglogical.source.publishing.publisher import Command, Publisher
from airflow_provider_pglogical.steps.capture import capture

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inspection:
    """What one look at the source shows: its problems, its tables, and the slot if it exists."""

    findings: Findings
    publisher: Publisher
    tables: table_reader.Tables
    slot: slot.Slot | None


def inspect_source(
    bound: BoundPipeline, connection: Connection, *, moved: bool = False
) -> Inspection:
    """Read the catalog, and change nothing. With `moved`, it is another database than the log's."""
    pipeline, log = bound.pipeline, bound.log
    identity, head = log.find_identity(), log.find_head()
    existing_slot = slot.read(connection, pipeline.slot)
    with one_snapshot(connection):
        publisher = table_reader.publisher(connection, pipeline, log)
        as_it_is = not publisher.owned and publisher.existing() >= set(publisher.names)
        cover = publisher.cover() if as_it_is else publisher.planned
        selected = table_reader.read(connection, pipeline, log, cover, moved=moved)
    definitions = list(selected.definitions.values())
    known = {*head.tables, *head.dropped} if head else set()
    by_table = {name: why for name, why in selected.refused.items() if name not in known}
    for sink in pipeline.sinks:
        layouts, problems = planner.layouts(sink, pipeline.selection, definitions)
        by_table |= problems | planner.shared_folders(pipeline, sink, layouts, definitions)
    by_table |= {each.name: each.misfit for each in definitions if each.misfit}
    own = {name: Problem(text) for name, text in by_table.items()}
    own |= {each.definition.name: each.problem for each in selected.wanted if each.problem}
    access = checks.access_problems(connection, definitions)
    sound = [
        e for e in selected.wanted if not (e.definition.name in own or e.definition.name in access)
    ]
    own |= {name: Problem(text) for name, text in publisher.filter_problems(sound).items()}
    general = [
        *checks.server_problems(connection, pipeline, new_slots=0 if existing_slot else 2),
        *checks.slot_problems(connection, pipeline, identity, existing_slot),
    ]
    publishing = publisher.problems([each for each in definitions if not each.problem])
    publishing += generated_columns.problems(connection, pipeline.selection)
    exclusions = list(matching.unmatched(connection, pipeline, selected.definitions))
    warnings = [*checks.server_warnings(connection, pipeline), *selected.warnings]
    findings = Findings(general, publishing, [*own.items(), *access.items()], exclusions, warnings)
    return Inspection(findings, publisher, selected, existing_slot)


def foreign_files(bound: BoundPipeline) -> Iterator[str]:
    """A problem for each file that is in the way of a new log."""
    if not bound.log.find_identity():
        for path in bound.log.foreign_files(sink.name for sink in bound.pipeline.sinks):
            yield (
                f"{bound.pipeline.log_uri}/{path} is someone else's file, and the log needs its "
                "name. Give the log a folder of its own."
            )


def create(bound: BoundPipeline) -> Manifest:
    """Create what is missing of the publication, the slot and the log, and return the log's head.

    A new pipeline starts only if it has no problem at all. A running one goes on with its healthy
    tables, since its slot must keep moving. The snapshot step fails for the others.
    """
    with bound.holding_slot() as connection:
        pipeline, log = bound.pipeline, bound.log
        inspection, head = inspect_source(bound, connection), log.find_head()
        findings = inspection.findings
        raise_all(findings.server if head else findings.all)
        if not head:
            bound.check_placement()
            raise_all(foreign_files(bound))
        for problem in findings.all + findings.exclusions + findings.warnings:
            logger.warning("%s", problem)
        # Nothing may be published on a server that is not the log's.
        source = continuity.identify(bound.source, pipeline.slot, head)
        if head:
            continuity.require_slot(connection, pipeline.slot, inspection.slot, head)
        elif not log.find_identity():
            _claim(bound, inspection)
        log.copy_identity()
        _publish(inspection, running=head is not None)
        if pipeline.failover and inspection.slot and not inspection.slot.failover:
            _enable_failover(bound, connection)
        if head:
            return head
        # A slot cannot decode changes that are older than its publication, so it comes second.
        own = inspection.slot
        start = own.confirmed_lsn if own else _create_slot(bound, inspection.publisher)
        created = log.identity.created_at
        first = Manifest(0, Position(1, start), Position(1, start), created, created, source)
        log.append(first)
        return log.head()


def _claim(bound: BoundPipeline, inspection: Inspection) -> None:
    """Write the log's identity, which says what the pipeline is about to create, and so owns."""
    pipeline, publisher = bound.pipeline, inspection.publisher
    bound.log.store.require_create_if_absent()
    identity = Identity(
        uuid.uuid4().hex,
        pipeline.name,
        pipeline.slot,
        pipeline.plugin.kind,
        slot.read_clocks(publisher.connection).now,
        owns_slot=inspection.slot is None,
        owns_publication=publisher.owned,
        owns_node=publisher.owned and publisher.lacks_node(),
    )
    if not bound.log.create(IDENTITY, identity):
        raise PglogicalError(f"Another pipeline has just taken {pipeline.log_uri}. Choose another.")


def _enable_failover(bound: BoundPipeline, connection: Connection) -> None:
    name = bound.pipeline.slot
    slot.released(connection, name)
    try:
        slot.enable_failover(bound.source, name)
    except PglogicalError as error:  # as on a standby; the slot must keep moving all the same
        logger.warning("Slot %s is not a failover slot, and could not be made one. %s", name, error)
    else:
        logger.info("Slot %s is now a failover slot", name)


def publish(bound: BoundPipeline) -> bool:
    """Bring the pipeline's own publication up to date, and say whether it changed."""
    with bound.holding_slot() as connection:
        return publish_holding_slot(bound, connection)


def publish_holding_slot(bound: BoundPipeline, connection: Connection) -> bool:
    return _publish(inspect_source(bound, connection), running=True)


def _publish(inspection: Inspection, *, running: bool) -> bool:
    """A new publication is made whole or not at all. In a running one, tables go singly."""
    publisher, selected = inspection.publisher, inspection.tables.wanted
    troubled = {name for name, _ in inspection.findings.tables}
    if not publisher.owned:
        return False
    healthy = [each for each in selected if each.definition.name not in troubled]
    left = [each.definition for each in selected if each.definition.name in troubled]
    for each in inspection.tables.still_wanted:
        if each.definition.filtered:  # by a `where` that has gone with its entry
            left.append(each.definition)
        else:
            healthy.append(each)
    commands, changed = publisher.commands(healthy, left), False
    if not (running or publisher.blocks_writers):
        commands = [Command.joined(commands)] if commands else []
    else:
        set_lock_timeout(publisher.connection, timedelta(seconds=1))
    for command in commands:
        try:
            publisher.run(command)
        except psycopg.DatabaseError as error:
            if not running or not error.sqlstate:
                raise
            said = error.diag.message_primary
            logger.warning("Left for the next run: %s (%s)", command.sql, said)
        else:
            logger.info("%s", command.sql)
            changed = True
    return changed


def wake(bound: BoundPipeline, outwait: Callable[[], None]) -> bool:
    """Put a new publication for append-only tables to use, and say whether there was one.

    `outwait` must let the open transactions end, and capture past them.
    """
    with bound.source.connect() as connection:
        if not table_reader.publisher(connection, bound.pipeline, bound.log).is_dormant():
            return False
    outwait()
    with bound.holding_slot() as connection:
        table_reader.publisher(connection, bound.pipeline, bound.log).wake()
    return True


def _create_slot(bound: BoundPipeline, publisher: Publisher) -> LSN:
    publisher.wake()  # a new slot has nothing older to send
    lsn = slot.create(publisher.connection, bound.pipeline)
    logger.info("Created slot %s at %s", bound.pipeline.slot, lsn)
    return lsn


def recover(bound: BoundPipeline) -> bool:
    """Like `create`, but go on in a new epoch after a gap. Every table then needs a new base."""
    try:
        create(bound)
        capture(bound)
    except (GapError, ProtocolError) as gap:
        logger.warning("Starting a new epoch. %s", gap.problem)
        _open_epoch(bound)
        return True
    return False


def _open_epoch(bound: BoundPipeline) -> None:
    with bound.holding_slot() as connection:
        pipeline, log = bound.pipeline, bound.log
        head, source = log.head(), continuity.identify(bound.source, pipeline.slot)
        moved = not source.same_database(head.source)
        inspection = inspect_source(bound, connection, moved=moved)
        raise_all(inspection.findings.server)
        if moved:
            if inspection.slot and not pipeline.adopt_slot:
                raise PglogicalError(
                    f"Connection {pipeline.conn_id!r} leads to another database than the log's, "
                    f"whose slot {pipeline.slot} may be someone else's. Correct the connection; "
                    "or, if the database has really moved, drop that slot first."
                )
            logger.warning(
                "If the old server still runs and has slot %s, drop it there.", pipeline.slot
            )
        slot.drop(connection, pipeline.slot)
        _publish(inspection, running=True)
        start = Position(head.end.epoch + 1, _create_slot(bound, inspection.publisher))
        opening = Manifest(
            head.number + 1,
            start,
            start,
            slot.read_clocks(connection).now,
            head.reached,
            source,
            head.next_ordinal,
            tables=manifest_builder.across_gap(head, start, head.tables),
            dropped=head.dropped,
            departed=manifest_builder.across_gap(head, start, head.departed),
            misdated=head.misdated,
            generation=head.generation + moved,
            taken_out=head.taken_out,
        )
        resnapshots.record(log, {resnapshots.ALL})  # another run may be first to their bases
        log.append(opening)
