"""The `check` command: list every problem of a pipeline at once, and change nothing."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path

import psycopg

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import Selection
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.plan import merged_layout, planner
from airflow_provider_pglogical.plan.lake_columns import roomy_decimal, with_stored_types
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.postgres.connection import Connection, scalar
from airflow_provider_pglogical.protocol import oids
from airflow_provider_pglogical.sinks.access import access_to
from airflow_provider_pglogical.source import backlog, continuity, generated_columns
from airflow_provider_pglogical.source.pacing import DEFAULT_BOUNDS
from airflow_provider_pglogical.source.problems import Problem, summarised
from airflow_provider_pglogical.steps import setup
from airflow_provider_pglogical.wording import counted

logger = logging.getLogger(__name__)

_LOCKS_PER_TABLE = 2
_LOCKS = """
    SELECT current_setting('max_locks_per_transaction')::int AS locks,
           current_setting('max_connections')::int
           + current_setting('max_prepared_transactions')::int AS sessions
"""


def check(bound: BoundPipeline) -> list[str]:
    pipeline, problems = bound.pipeline, list[str]()
    tables = cache(partial(_source_tables, bound))
    parts: list[Callable[[], Iterable[str] | None]] = [
        partial(source_problems, bound),
        partial(_type_map_problems, bound),
        partial(_hash_key_problems, bound),
        partial(_settings_problems, bound),
        partial(_folder_problems, "log_uri", pipeline.log_uri),
        *(partial(_sink_problems, bound, sink, tables) for sink in pipeline.sinks),
        bound.check_spark,
    ]
    for part in parts:
        try:
            problems.extend(part() or ())
        except PglogicalError as error:
            problems.append(str(error))
    return list(dict.fromkeys(problems))  # several parts may fail for one connection


def source_problems(bound: BoundPipeline) -> Iterator[str]:
    """The source's problems. A gap is raised, after the others have been yielded."""
    with bound.source.connect() as connection:
        inspection = setup.inspect_source(bound, connection)
        tables = list(inspection.tables.definitions.values())
        left_out = generated_columns.left_out(connection, bound.pipeline.selection, tables)
        for warning in (*inspection.findings.warnings, *left_out):
            logger.warning("%s", warning)
        yield from inspection.findings.all + inspection.findings.exclusions
        yield from setup.foreign_files(bound)
        yield from _lock_problems(connection, tables)
        yield from _merge_problems(bound, tables)
        _warn_of_numbers(bound, inspection.tables.definitions)
        if not inspection.findings.server:
            head = bound.log.find_head()
            continuity.identify(bound.source, bound.pipeline.slot, head)
            if head:
                continuity.require_slot(connection, bound.pipeline.slot, inspection.slot, head)
                _require_readable(bound)


def _require_readable(bound: BoundPipeline) -> None:
    """Have the server decode as much as the next capture may take in its first window."""
    pipeline, (_, window_bytes) = bound.pipeline, DEFAULT_BOUNDS["stream"]
    waiting = backlog.find(bound.source, pipeline.name, pipeline.slot, pipeline.plugin)
    for _ in waiting.chunks(window_bytes, bound.log.head().agreement):
        pass


def _lock_problems(connection: Connection, tables: list[Definition]) -> Iterator[str]:
    """Publishing locks all tables in one transaction, and a snapshot takes a lock for each."""
    locks, sessions = connection.execute(_LOCKS).fetchall()[0]
    count = sum(len(table.leaves) + table.partitioned for table in tables)
    if (needed := math.ceil(_LOCKS_PER_TABLE * count / sessions)) > locks:
        yield (
            f"The pipeline's {count:,} tables and partitions need up to "
            f"{_LOCKS_PER_TABLE * count:,} locks at once, and the server has room for "
            f"{locks * sessions:,}. Have a DBA run this, and restart the server: "
            f"ALTER SYSTEM SET max_locks_per_transaction = {needed + locks};"
        )


def _merge_problems(bound: BoundPipeline, tables: list[Definition]) -> list[str]:
    """The members that have no room beside the others. Other pipelines' are known only to a job."""
    found: dict[tuple[str, str], None] = {}
    for sink in bound.pipeline.sinks:
        members: dict[str, dict[str, Layout]] = defaultdict(dict)
        for name, layout in planner.layouts(sink, bound.pipeline.selection, tables).usable.items():
            if layout.member:
                members[layout.table][name] = layout
        for merged, own in members.items():
            logger.info("%s in sink %s has %s", merged, sink.name, counted(len(own), "member"))
            found |= dict.fromkeys(merged_layout.union(own).problems.items())
    return summarised((name, Problem(text)) for name, text in found)


def _warn_of_numbers(bound: BoundPipeline, tables: dict[str, Definition]) -> None:
    """Name the numeric columns that a lake has, or will get, as strings."""
    pipeline, head = bound.pipeline, bound.log.find_head()
    as_text: dict[tuple[str, str | None], dict[str, str]] = defaultdict(dict)  # each one's decimal
    for sink in pipeline.sinks:
        if not (sink.typed and mode_of(sink).has_source_columns):
            continue
        marks = receipts.read(bound.log, sink).watermarks if head else {}
        for name, wanted in planner.layouts(
            sink, pipeline.selection, tables.values()
        ).usable.items():
            mark, table = marks.get(name), tables[name]
            layout = with_stored_types(wanted, mark.layout, table) if mark else wanted
            entry = _entry_for(sink, pipeline.selection, name)
            for column in _numbers_as_text(layout, table):
                as_text[entry][column.name] = roomy_decimal(column)
    for (name, merged), decimals in as_text.items():
        merge = f"merge_into={merged!r}, " if merged else ""
        logger.warning(
            "%s: Its columns %s are numbers that a lake has as strings, where 9.5 exceeds 10.25. "
            "To have decimals, use Table(%r, %scolumn_types=%r). That rewrites the table.",
            *(merged or name, ", ".join(decimals), name, merge, decimals),
        )


def _entry_for(sink: Sink, selection: Selection, table: str) -> tuple[str, str | None]:
    """The name of a `Table` for all the members of a table's merged table, and its `merge_into`."""
    entry = sink.naming(selection, name := TableName.parse(table))
    if not (entry and entry.merge_into):
        return table, None
    return str(entry.pattern._replace(table=name.table)), str(entry.target(name))


def _numbers_as_text(layout: Layout, table: Definition) -> list[Column]:
    """A key is spared, since it is rather joined on than added up, and must stay exact."""
    return [
        table.by_attnum[field.attnum]
        for field in layout.source_fields
        if field.base_oid in (oids.NUMERIC, oids.MONEY)
        and field.natural
        and "string" in field.type
        and field.attnum not in layout.key
    ]


def _type_map_problems(bound: BoundPipeline) -> Iterator[str]:
    with bound.source.connect() as connection:
        for name in bound.pipeline.type_map:
            if not _is_type(connection, name):
                yield f"type_map has {name!r}, which is not a type of the source. Correct it."


def _is_type(connection: Connection, name: str) -> bool:
    """A name without a schema may be of any."""
    query = "SELECT to_regtype(%s) IS NOT NULL OR EXISTS (SELECT FROM pg_type WHERE typname = %s)"
    try:
        return bool(scalar(connection, query, name, name.lower()))
    except (psycopg.ProgrammingError, psycopg.DataError):
        return False


def _hash_key_problems(bound: BoundPipeline) -> None:
    bound.hash_key()


def _settings_problems(bound: BoundPipeline) -> Iterator[str]:
    """Settings with which runs go on, until they cost the slot or the source's disk."""
    setting = "SELECT current_setting(%s, true)"
    no_feedback = "SELECT pg_is_in_recovery() AND NOT current_setting('hot_standby_feedback')::bool"
    with bound.source.connect() as connection:
        if scalar(connection, no_feedback):
            yield (
                "The source is a standby with hot_standby_feedback = off, so a vacuum on its "
                "primary will invalidate the slot. Have a DBA run this on the standby: "
                "ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf();"
            )
        if (
            bound.pipeline.failover
            and scalar(connection, setting, "synchronized_standby_slots") == ""
        ):
            logger.warning(
                "failover is on, but synchronized_standby_slots is empty. So the log can get ahead "
                "of a standby, whose promotion is then a gap. Have a DBA put the standbys' "
                "physical slots in that setting."
            )
        if scalar(connection, setting, "max_slot_wal_keep_size") == "-1":
            logger.warning(
                "max_slot_wal_keep_size is unlimited, so the slot fills the source's disk with WAL "
                "while the DAG is paused or fails. Past a limit, the server gives up the slot "
                "instead. With a size that the disk has to spare, have a DBA run: "
                "ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT pg_reload_conf();"
            )


def _source_tables(bound: BoundPipeline) -> list[Definition]:
    """Empty if the source cannot be read, so that the sinks are still checked."""
    try:
        with bound.source.connect() as connection:
            return list(setup.inspect_source(bound, connection).tables.definitions.values())
    except PglogicalError:
        return []


def _sink_problems(
    bound: BoundPipeline, sink: Sink, tables: Callable[[], list[Definition]]
) -> Iterator[str]:
    if sink.location and not bound.launcher.remote:
        yield from _folder_problems(f"The warehouse of sink {sink.name}", sink.location)
    access = access_to(sink, bound.pipeline.log_uri, bound.sink_secrets(sink))
    layouts = planner.layouts(sink, bound.pipeline.selection, tables()).usable
    yield from access.problems({each.table for each in layouts.values()})
    access.check_catalog()


def _folder_problems(what: str, uri: str) -> Iterator[str]:
    if path := local_path(uri):
        nearest = next(filter(os.path.exists, [Path(path), *Path(path).parents]))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            yield (
                f"{what} is {path}, but {nearest} is not a folder that this user may write. "
                "Create it for Airflow's user, or choose another."
            )
