"""Apply a staged edit to its table, inside the batch's transaction.

Changed rows are deleted and inserted again, so that unique constraints hold at every step, even
when rows swap their values.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from airflow_provider_pglogical.config.names import quote
from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.records import COPIES, TOMBSTONE
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.layout import Field
from airflow_provider_pglogical.postgres.connection import scalar
from airflow_provider_pglogical.sinks.interface import DivergedError
from airflow_provider_pglogical.sinks.postgres import own_columns
from airflow_provider_pglogical.sinks.postgres.own_columns import OwnColumns
from airflow_provider_pglogical.sinks.postgres.staging import Staging, StagingTable
from airflow_provider_pglogical.sinks.postgres.target import Target, cast

_AFTER_DELETE = "(SELECT count(*) FROM gone) >= 0"  # makes an insert wait for the whole delete


class Keeping(NamedTuple):
    """What it takes to keep the values of a table's own columns."""

    own: OwnColumns
    saved: str | None  # the table that has them, if all rows have been deleted already
    moves: StagingTable | None  # the rows that got another key


class Statements:
    """The DELETE and the INSERT that carry out one staged edit."""

    def __init__(self, target: Target, staging: Staging, keeping: Keeping | None) -> None:
        self._target, self._staging, self._edit = target, staging.table.name, staging
        self._layout, self._keeping = target.layout, keeping
        self._columns: dict[str, Any] = target.columns()

    def run(self) -> None:
        connection = self._target.connection
        # An extension's type has its operators in its own schema.
        schemas = sorted({column.type_schema for column in self._columns.values()} - {"pg_catalog"})
        connection.execute(f"SET LOCAL search_path = {', '.join(['pg_catalog', *schemas])}")
        if cdc_columns.DELETED in self._layout.attnums and self._layout.key:
            connection.execute(self._drop_respelt_keys())
        if self._edit.record_schema.unchanged:
            self._require_start_rows()
        deletes = not self._edit.replace and (self._layout.key or self._edit.removes)
        if self._keeping and (deletes or self._keeping.saved):
            connection.execute(self._exchange(self._keeping))
        elif self._edit.record_schema.unchanged:
            # One statement, so that the insert still sees the rows that were deleted.
            connection.execute(
                f"WITH gone AS ({self._delete()} RETURNING 1) {self._insert()} AND {_AFTER_DELETE}"
            )
        else:
            if deletes:
                connection.execute(self._delete())
            connection.execute(self._insert())
        connection.execute("SET LOCAL search_path = pg_catalog")

    def _exchange(self, keeping: Keeping) -> str:
        """Rows that continue a deleted one get its own values, and the others their defaults."""
        own, soft = keeping.own, cdc_columns.DELETED in self._layout.attnums
        gone = f"TABLE {keeping.saved}" if keeping.saved else f"{self._delete()} {own.returning}"
        moves = self._moves(keeping.moves, own.after)
        identity = own_columns.identity(map(self._cast, own.after))
        added = f"(SELECT *, {identity} AS identity FROM {self._staging} s WHERE NOT {TOMBSTONE})"
        # The planner cannot tell how many rows have gone. A full join is never a nested loop.
        return f"""
            WITH gone AS ({gone}),
            added AS (
                SELECT * FROM ({own_columns.numbered(added)}) a
                FULL JOIN ({own.kept("gone", moves, soft_deletes=soft)}) k USING (identity, copy)),
            continued AS ({self._insert("added", own)} AND s.rank IS NOT NULL AND {_AFTER_DELETE})
            {self._insert("added")} AND s.rank IS NULL AND {_AFTER_DELETE}
        """

    def _moves(self, moves: StagingTable | None, fields: Sequence[Field]) -> str | None:
        if not moves or not all(records.value(f.attnum) in moves.columns for f in fields):
            return None  # as when the table has just got another key
        first, last = (
            own_columns.identity(
                cast(moves.column(name(f.attnum)), self._columns[f.name], f) for f in fields
            )
            for name in (records.start_key, records.value)
        )
        return f"SELECT {first} AS identity, {last} AS destination, {TOMBSTONE} FROM {moves.name} s"

    def _staged(self, name: str) -> str:
        return self._edit.table.column(name)

    def _is_unchanged(self, attnum: int) -> str:
        return f"{self._staged(records.unchanged(attnum))}::boolean"

    def _cast(self, field: Field, column: str | None = None) -> str:
        value = self._staged(column or records.value(field.attnum))
        return cast(value, self._columns[field.name], field)

    def _same_key(self, *, start_key: bool = False) -> str:
        name = records.start_key if start_key else records.value
        return " AND ".join(
            f"t.{quote(field.name)} = {self._cast(field, name(field.attnum))}"
            for field in self._layout.key_fields
        )

    def _same_text(self, fields: Sequence[Field]) -> str:
        """Text compares where a type has no equality, and tells 1.0 from 1.00."""
        stored = ", ".join(f"t.{quote(field.name)}" for field in fields)
        return f"ROW({stored})::text = ROW({', '.join(map(self._cast, fields))})::text"

    def _drop_respelt_keys(self) -> str:
        """A key that went from 1.0 to 1.00 left a deleted row, for which the index has no room."""
        keys = ", ".join(map(self._cast, self._layout.key_fields))
        deleted, lsn = (
            self._staged(records.value(n)) for n in (cdc_columns.DELETED, cdc_columns.LSN)
        )
        return f"""
            DELETE FROM {self._staging} WHERE ctid IN (
                SELECT place FROM (
                    SELECT ctid, row_number() OVER (
                        PARTITION BY {keys} ORDER BY {deleted}::boolean, {lsn}::pg_lsn DESC)
                    FROM {self._staging} s WHERE NOT {TOMBSTONE}
                ) AS equal (place, rank) WHERE rank > 1)
        """

    def _delete(self) -> str:
        rows = self._target.rows
        if self._layout.key:
            # A repair names keys of the past, and a live row may spell an equal one differently.
            return f"""
                DELETE FROM {rows} t USING {self._staging} s WHERE {self._same_key()}
                   AND (NOT s.{TOMBSTONE} OR {self._same_text(self._layout.key_fields)})
            """
        return f"""
            DELETE FROM {rows} t WHERE (tableoid, ctid) IN (
                SELECT relation, place FROM (
                    SELECT t.tableoid, t.ctid, s.{COPIES} - row_number() OVER (PARTITION BY s.ctid)
                    FROM {rows} t JOIN {self._staging} s
                      ON s.{TOMBSTONE} AND {self._same_text(self._layout.fields)}
                ) AS equal (relation, place, to_go) WHERE to_go >= 0)
        """

    def _insert(self, staged: str | None = None, own: OwnColumns | None = None) -> str:
        unchanged, fields = self._edit.record_schema.unchanged, self._layout.fields
        values = [self._cast(field) for field in fields]
        for index, field in enumerate(fields):
            if field.attnum in unchanged:
                kept = f"WHEN {self._is_unchanged(field.attnum)} THEN t.{quote(field.name)}"
                values[index] = f"CASE {kept} ELSE {values[index]} END"
        names = [*(field.name for field in fields), *(own.names if own else ())]
        values += [f"s.{alias}" for alias in (own.aliases if own else ())]
        return (
            f"INSERT INTO {self._target.name.sql} ({', '.join(map(quote, names))}) "
            f"OVERRIDING SYSTEM VALUE SELECT {', '.join(values)} "
            f"FROM {self._with_start_rows(staged or self._staging)} WHERE NOT s.{TOMBSTONE}"
        )

    def _with_start_rows(self, staged: str) -> str:
        if not self._edit.record_schema.unchanged:
            return f"{staged} s"
        added = f"(SELECT * FROM {staged} WHERE NOT {TOMBSTONE} OFFSET 0)"
        return f"{added} s LEFT JOIN {self._target.rows} t ON {self._same_key(start_key=True)}"

    def _require_start_rows(self) -> None:
        wanting = " OR ".join(map(self._is_unchanged, self._edit.record_schema.unchanged))
        rows = self._with_start_rows(self._staging)
        query = f"SELECT true FROM {rows} WHERE t.ctid IS NULL AND ({wanting}) LIMIT 1"
        if scalar(self._target.connection, query):
            raise DivergedError(f"{self._target.name} lacks a row whose large value is needed.")
