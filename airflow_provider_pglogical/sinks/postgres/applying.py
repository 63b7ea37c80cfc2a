"""One table's part of a batch's transaction: its columns, its rows, and its watermark."""

import logging
from dataclasses import dataclass

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.sinks import interface
from airflow_provider_pglogical.sinks.interface import Commit
from airflow_provider_pglogical.sinks.postgres import (
    old_values,
    own_columns,
    references,
    watermarks,
)
from airflow_provider_pglogical.sinks.postgres.draft import StagedCommit
from airflow_provider_pglogical.sinks.postgres.own_columns import OwnColumns
from airflow_provider_pglogical.sinks.postgres.source_server import TargetKind
from airflow_provider_pglogical.sinks.postgres.staging import Staged, new_name
from airflow_provider_pglogical.sinks.postgres.statements import Statements
from airflow_provider_pglogical.sinks.postgres.target import Target

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    """The transaction in which a job applies its staged edits."""

    connection: Connection
    job: str
    quiet: bool  # triggers and foreign keys are off
    kind: TargetKind

    def apply(self, commit: Commit, staged: StagedCommit) -> None:
        connection, layout, replace = self.connection, commit.layout, commit.replace
        for each in filter(None, staged):
            each.require_whole(connection)
        old = commit.previous.layout if commit.previous else None
        target = Target(connection, layout)
        created = not target.exists or watermarks.read(connection, layout.target).created
        new_key = created and replace and (not old or _key_names(old) != _key_names(layout))
        own, gone = OwnColumns.of(target, old, replace=replace), None
        if not target.exists:
            target.create()
        else:
            self._require_writable(target, old, replace=replace)
            if old and replace:
                gone = self._empty(target, own)
            if new_key:
                target.drop_key()
            target.evolve(old, emptied=replace)
            old_values.require_fit(target, staged.edits, commit.converted, self.job)
        target.comment(old)
        self._resolve_references(target, staged.edits, created=created)
        statements = Statements(target, staged.edits)
        if cdc_columns.DELETED in layout.attnums and layout.key:
            connection.execute(statements.drop_respelt_keys())
        if not replace and (layout.key or any(load.removes for load in staged.edits.loads)):
            if own:
                gone = f"{statements.delete()} {own.returning}"
            else:
                connection.execute(statements.delete())
        connection.execute(
            statements.exchange(gone, own, staged.moves) if own and gone else statements.insert()
        )
        if new_key:
            target.add_key()
        watermarks.write(connection, commit.watermark, created=created)

    def _require_writable(self, target: Target, old: Layout | None, *, replace: bool) -> None:
        if not self.quiet and target.has_triggers():
            raise PglogicalError(
                f"{target.name} has foreign keys or triggers, which must not fire in a mirror. "
                "Drop them, or have a DBA run: GRANT SET ON PARAMETER session_replication_role TO "
                f"{quote(self.connection.info.user)};"
            )
        if old is None:
            _require_empty(target, self.kind)
        elif old != target.layout:
            own_columns.require_free_names(target, old, replace=replace)

    def _empty(self, target: Target, own: OwnColumns | None) -> str | None:
        """Delete all rows. Return a query for the values of its own columns, if it has any."""
        delete = f"DELETE FROM {target.rows} t"  # readers that are under way would see a TRUNCATE
        if own is None:
            self.connection.execute(delete)
            return None
        saved = new_name(self.job)
        self.connection.execute(
            f"CREATE UNLOGGED TABLE {saved} AS WITH gone AS ({delete} {own.returning}) TABLE gone"
        )
        return f"TABLE {saved}"

    def _resolve_references(self, target: Target, edits: Staged, *, created: bool) -> None:
        # In the source's own database, a stand-in would take a name from the application.
        stand_ins = self.kind is not TargetKind.SOURCE
        for field in target.layout.fields:
            column, name = target.columns[field.name], quote(field.name)
            if not references.is_reference(column.base_type):
                continue
            value = edits.column(records.value(field.attnum))
            texts = f"SELECT DISTINCT {value}::text FROM {edits.rows}"
            if references.resolves(self.connection, column, texts, stand_ins=stand_ins):
                continue
            problem = (
                f"Column {name} of {target.name} is {column.type}, and one of its values names "
                "something that the target database lacks."
            )
            if not created:
                raise PglogicalError(
                    f"{problem} Create that object there, or run: "
                    f"ALTER TABLE {target.name.sql} ALTER {name} TYPE text;"
                )
            logger.warning("%s The column becomes text.", problem)
            target.alter(f"ALTER {name} TYPE text")


def _require_empty(target: Target, kind: TargetKind) -> None:
    """A table without a watermark is somebody else's, for as long as it has rows."""
    if target.has_rows():
        caution = "make sure that this database is a copy of the source and not the source, and "
        raise interface.foreign_rows(
            str(target.name),
            "Or hand the table over, without its rows: "
            f"{caution if kind is TargetKind.COPY else ''}run: {target.emptying()}",
        )


def _key_names(layout: Layout) -> list[str]:
    return [field.name for field in layout.key_fields]
