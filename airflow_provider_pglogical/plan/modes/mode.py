"""What the pipeline needs to know of a mode."""

import abc
from collections.abc import Collection
from typing import ClassVar

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.plan.plan import Goal, Plan, TableState
from airflow_provider_pglogical.protocol.lsn import Position


class Mode(abc.ABC):
    """The rules by which a sink's table follows the log. They read the log, and never the sink."""

    name: ClassVar[str]  # the sink's `mode`; variants of one mode carry on from each other's tables
    only_grows: ClassVar[bool] = False  # no row is ever changed, so its rows tell how far it is
    has_source_columns: ClassVar[bool] = True  # or else columns of its own, alike for all tables
    needs_base: ClassVar[bool]  # it cannot start, or go on after a break, without a snapshot
    rebuildable: ClassVar[bool]  # the log can give all its rows again, so they may be replaced
    verifiable: ClassVar[bool]  # `verify` can compare it with a snapshot of the source

    @abc.abstractmethod
    def layout(self, sink: Sink, definition: Definition, options: Table) -> Layout:
        """The table that it keeps for a source table. Raises if the options do not fit."""

    @abc.abstractmethod
    def next_step(self, state: TableState, goal: Goal) -> Plan | None:
        """The next commit of a table that `is_ready`. None if it is at the goal."""

    @abc.abstractmethod
    def complete_until(self, table_log: TableLog, mark: Watermark) -> Position:
        """How far a table with this watermark is known to lack nothing.

        A stored watermark moves only when its table is written, so this may lie beyond it.
        `status` and the freshness sensor report this position.
        """

    @abc.abstractmethod
    def needed_from(self, table_log: TableLog, mark: Watermark | None) -> Position | None:
        """Where the changes begin that retention must keep for this table. None for none."""

    def carried(
        self, wanted: Layout, old: Layout, definition: Definition, unfit: Collection[int] = ()
    ) -> Layout:
        """The layout for a table that has rows in the old one. `unfit` is as in `Goal`."""
        return wanted

    def is_ready(self, table_log: TableLog) -> bool:
        """Whether the log has what it takes to write the table."""
        return table_log.is_whole if self.needs_base else not table_log.definition.problem

    def require_continuable(self, table_log: TableLog, mark: Watermark, layout: Layout) -> None:  # noqa: B027
        """Raise if the table can neither go on from this watermark, nor be replaced."""

    def departed_tables(self, log: Log, sink: Sink) -> dict[str, TableLog]:
        """The tables that are gone from the source, and on which the sink still has work."""
        if not (head := log.head()).departed:
            return {}
        floor, marks = log.segment(log.floor()), receipts.read(log, sink).watermarks
        merges = any(mark.layout.member for mark in marks.values())

        def has_work(table_log: TableLog) -> bool:
            mark = marks.get(table_log.name)
            # A purged member stays among them, since a rollback may bring its rows back.
            if self.has_source_columns and (mark.layout.member if mark else merges):
                return True
            return not self.rebuildable and self.lacks_last_changes(table_log, mark)

        departed = (TableLog(log, head, floor, name, None) for name in head.departed)
        return {each.name: each for each in departed if has_work(each)}

    def lacks_last_changes(self, table_log: TableLog, mark: Watermark | None) -> bool:
        """Whether a departed table has changes in the log that are yet to be written."""
        return False
