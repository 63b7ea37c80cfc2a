"""One table's part of a batch's transaction: its columns, its rows, and its watermark."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psycopg

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.sinks import interface
from airflow_provider_pglogical.sinks.interface import Commit
from airflow_provider_pglogical.sinks.postgres import (
    copying,
    old_values,
    own_columns,
    references,
    rows,
)
from airflow_provider_pglogical.sinks.postgres.draft import StagedCommit
from airflow_provider_pglogical.sinks.postgres.own_columns import OwnColumns
from airflow_provider_pglogical.sinks.postgres.pool import Pool
from airflow_provider_pglogical.sinks.postgres.rows import Rows
from airflow_provider_pglogical.sinks.postgres.source_server import TargetKind
from airflow_provider_pglogical.sinks.postgres.staging import Staged
from airflow_provider_pglogical.sinks.postgres.statements import Statements
from airflow_provider_pglogical.sinks.postgres.target import Target
from airflow_provider_pglogical.sinks.postgres.watermarks import Stored, Watermarks
from airflow_provider_pglogical.threads import in_background

logger = logging.getLogger(__name__)


class _TakenKeyError(Exception):
    """An added row broke a constraint, perhaps only because its key has a row that is to go."""


@dataclass(frozen=True)
class Batch:
    """The transaction in which a job applies its staged edits."""

    connection: Connection
    pool: Pool
    watermarks: Watermarks
    id: str
    quiet: bool  # triggers and foreign keys are off
    kind: TargetKind

    def apply(self, commit: Commit, staged: StagedCommit, stored: Stored) -> None:
        """After an error, the transaction goes on without this table."""
        try:
            with self.connection.transaction():
                self._apply(commit, staged, stored, may_copy=True)
        except _TakenKeyError:
            with self.connection.transaction():
                self._apply(commit, staged, stored, may_copy=False)

    def _apply(
        self, commit: Commit, staged: StagedCommit, stored: Stored, *, may_copy: bool
    ) -> None:
        connection, layout, replace = self.connection, commit.layout, commit.replace
        old = commit.previous.layout if commit.previous else None
        target = Target(connection, layout)
        created = not target.exists or stored.created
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
        target.comment(old)
        finds_rows = (new_key or target.enforces_key) if layout.key else not staged.edits.removes
        if may_copy and finds_rows and not (own or commit.converted) and _takes_text(target):
            self._copy(target, staged.edits, new_key=new_key)
        else:
            with contextlib.ExitStack() as stack:
                statements = self._statements(stack, target, commit, staged.edits, created=created)
                if not replace and (layout.key or staged.edits.removes):
                    if own:
                        gone = f"{statements.delete()} {own.returning}"
                    else:
                        connection.execute(statements.delete())
                if own and gone:
                    moves = self._moves(stack, staged.moves, own)
                    connection.execute(statements.exchange(gone, own, moves))
                else:
                    connection.execute(statements.insert())
            if own and replace:
                connection.execute(f"DROP TABLE {self._saved}")
            if new_key:
                target.add_key()
        self.watermarks.write(connection, commit.watermark, created=created)

    def _copy(self, target: Target, edits: Staged, *, new_key: bool) -> None:
        """The quick way. It leaves it to the index to tell whether an added key has a row."""
        connection, names = self.connection, [field.name for field in target.layout.fields]
        types = [target.columns[name].bare_type for name in names]
        for keys in edits.batches(connection, removed=True):
            connection.execute(Statements(target, rows.removed_keys(keys)).delete())
        try:
            for encoded in self._encoded(edits, types):
                copying.send(connection, target.name.sql, names, encoded)
            if new_key:
                target.add_key()
        except psycopg.IntegrityError:
            raise _TakenKeyError from None

    def _encoded(self, edits: Staged, types: Sequence[str]) -> Iterator[copying.Encoded]:
        """The added rows. While the server takes one batch of many, the next is made ready."""
        if not any(load.table for load in edits.loads):
            batches = edits.batches(self.connection, removed=False)
            yield from (copying.encoded(batch, types) for batch in batches)
            return
        with self.pool.connection() as other:
            ready = (copying.encoded(e, types) for e in edits.batches(other, removed=False))
            upcoming = in_background(lambda: next(ready, None))
            while encoded := upcoming.result():
                upcoming = in_background(lambda: next(ready, None))
                try:
                    yield encoded
                finally:
                    upcoming.exception()  # so that the connection is not closed under it

    def _statements(
        self,
        stack: contextlib.ExitStack,
        target: Target,
        commit: Commit,
        staged: Staged,
        *,
        created: bool,
    ) -> Statements:
        """For edits whose values the table's columns have been found, or made, to take."""
        keys = list(map(records.value, commit.layout.key))
        edits = stack.enter_context(rows.relation(self.connection, staged, self.id, keys))
        old_values.require_fit(target, edits, commit.converted, self.id)
        self._resolve_references(target, edits, created=created)
        statements = Statements(target, edits)
        soft_deletes = cdc_columns.DELETED in commit.layout.attnums
        return statements.without_respelt_keys() if soft_deletes and keys else statements

    def _moves(
        self, stack: contextlib.ExitStack, moves: Staged | None, own: OwnColumns
    ) -> Rows | None:
        if not moves or any(records.value(f.attnum) not in moves.columns for f in own.after):
            return None  # as when the table has just got another key
        return stack.enter_context(rows.relation(self.connection, moves, self.id))

    @property
    def _saved(self) -> str:
        """The table that has the values of a table's own columns, while all its rows are gone."""
        return f"_cdc.staging_{self.id}_0"

    def _require_writable(self, target: Target, old: Layout | None, *, replace: bool) -> None:
        if not self.quiet and target.has_triggers:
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
        saved = self._saved
        self.connection.execute(
            f"CREATE UNLOGGED TABLE {saved} AS WITH gone AS ({delete} {own.returning}) TABLE gone"
        )
        return f"TABLE {saved}"

    def _resolve_references(self, target: Target, edits: Rows, *, created: bool) -> None:
        # In the source's own database, a stand-in would take a name from the application.
        stand_ins = self.kind is not TargetKind.SOURCE
        for field in target.layout.fields:
            column, name = target.columns[field.name], quote(field.name)
            if not references.is_reference(column.base_type):
                continue
            value = edits.column(records.value(field.attnum))
            texts = f"SELECT DISTINCT {value}::text FROM {edits.source}"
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


def _takes_text(target: Target) -> bool:
    """Whether COPY can fill it, as no value needs checking or computing first."""
    pairs = ((target.columns[field.name], field) for field in target.layout.fields)
    return target.takes_copy and not any(
        references.is_reference(column.base_type) or column.amount_places(field) is not None
        for column, field in pairs
    )


def _key_names(layout: Layout) -> list[str]:
    return [field.name for field in layout.key_fields]
