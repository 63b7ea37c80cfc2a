"""One table's part of a batch's transaction: its columns, its rows, and its watermark."""

from dataclasses import dataclass

from airflow_provider_pglogical.config.names import quote
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.postgres.connection import Connection, scalar
from airflow_provider_pglogical.sinks import interface
from airflow_provider_pglogical.sinks.interface import Commit
from airflow_provider_pglogical.sinks.postgres import own_columns, references, watermarks
from airflow_provider_pglogical.sinks.postgres.own_columns import OwnColumns
from airflow_provider_pglogical.sinks.postgres.source_server import Kinship
from airflow_provider_pglogical.sinks.postgres.staging import Staging, StagingTable, new_name
from airflow_provider_pglogical.sinks.postgres.statements import Keeping, Statements
from airflow_provider_pglogical.sinks.postgres.target import Target


@dataclass(frozen=True)
class Batch:
    """The transaction in which a job applies its staged edits."""

    connection: Connection
    job: str
    quiet: bool  # triggers and foreign keys are off
    kinship: Kinship

    def apply(self, commit: Commit, staging: Staging, moves: StagingTable | None) -> None:
        connection = self.connection
        if scalar(connection, f"SELECT count(*) FROM {staging.table.name}") != staging.rows:
            raise TransientError(
                "The staged rows are incomplete, as after a crash of the target. Retry."
            )
        target = Target(connection, commit.layout)
        old = commit.previous.layout if commit.previous else None
        created = not target.exists or watermarks.read(connection, commit.layout.target).created
        rekeyed = not old or _key_names(old) != _key_names(commit.layout)
        new_key, keeping = created and rekeyed and staging.replace, None
        if not target.exists:
            target.create()
        else:
            self._require_writable(target, old, replace=staging.replace)
            own = OwnColumns.of(target, old, replace=staging.replace)
            saved = self._empty(target, own) if old and staging.replace else None
            keeping = Keeping(own, saved, moves) if own else None
            if new_key:
                target.drop_key()
            target.evolve(old, emptied=staging.replace)
        target.comment(old)
        self._resolve_references(target, staging.table, created=created)
        Statements(target, staging, keeping).run()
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
            _require_empty(target, self.kinship)
        elif old != target.layout:
            own_columns.require_free_names(target, old, replace=replace)

    def _empty(self, target: Target, own: OwnColumns | None) -> str | None:
        """Return the table that has the values of its own columns, if it has any."""
        delete = f"DELETE FROM {target.rows} t"  # readers that are under way would see a TRUNCATE
        if own is None:
            self.connection.execute(delete)
            return None
        saved = new_name(self.job)
        self.connection.execute(
            f"CREATE UNLOGGED TABLE {saved} AS WITH gone AS ({delete} {own.returning}) TABLE gone"
        )
        return saved

    def _resolve_references(self, target: Target, table: StagingTable, *, created: bool) -> None:
        columns = target.columns()
        # In the source's own database, a stand-in would take a name from the application.
        stand_ins = self.kinship is not Kinship.SOURCE
        for field in target.layout.fields:
            if references.is_reference((column := columns[field.name]).base_type):
                value = table.column(records.value(field.attnum))
                staged = f"SELECT DISTINCT {value}::text FROM {table.name} s"
                references.resolve(
                    self.connection,
                    target.name,
                    column,
                    staged,
                    created=created,
                    stand_ins=stand_ins,
                )


def _require_empty(target: Target, kinship: Kinship) -> None:
    """A table without a watermark is somebody else's, for as long as it has rows."""
    if target.has_rows():
        doubt = "make sure that this database is a copy of the source and not the source, and "
        raise interface.foreign_rows(
            str(target.name),
            "Or hand the table over, without its rows: "
            f"{doubt if kinship is Kinship.COPY else ''}run: {target.emptying()}",
        )


def _key_names(layout: Layout) -> list[str]:
    return [field.name for field in layout.key_fields]
