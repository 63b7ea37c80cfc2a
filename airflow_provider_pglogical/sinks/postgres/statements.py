"""Apply staged edits to their table, inside the batch's transaction.

Changed rows are deleted and inserted again, so that unique constraints hold at every step, even
when rows swap their values.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from airflow_provider_pglogical.kernel import moves, records
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.layout import Field
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.sinks.postgres import own_columns
from airflow_provider_pglogical.sinks.postgres.own_columns import OwnColumns, row_text
from airflow_provider_pglogical.sinks.postgres.rows import REMOVED, Rows
from airflow_provider_pglogical.sinks.postgres.target import Target

_ADDED = f"NOT s.{REMOVED}"
_ONE_SPELLING = ("smallint", "integer", "bigint", "uuid")
_AFTER_DELETE = "(SELECT count(*) FROM gone) >= 0"  # makes an insert wait for the whole delete


class Statements:
    """The SQL for one table's staged edits."""

    def __init__(self, target: Target, edits: Rows) -> None:
        self._target, self._edits, self._layout = target, edits, target.layout

    def without_respelt_keys(self) -> "Statements":
        """A key that went from 1.0 to 1.00 left a deleted row, for which the index has no room."""
        keys, edits = ", ".join(self._values(self._layout.key_fields)), self._edits
        deleted, lsn = (
            edits.column(records.value(n)) for n in (cdc_columns.DELETED, cdc_columns.LSN)
        )
        source = f"""(
            SELECT * FROM (
                SELECT *, row_number() OVER (PARTITION BY {REMOVED}, {keys}
                                             ORDER BY {deleted}::boolean, {lsn}::pg_lsn DESC) AS nth
                FROM {edits.source}
            ) s WHERE {REMOVED} OR nth = 1) s"""
        return Statements(self._target, replace(edits, source=source))

    def delete(self) -> str:
        """Delete the rows that are removed, and those whose keys are added."""
        rows, columns, edits = self._target.rows, self._target.columns, self._edits
        fields = self._layout.identifying.fields
        stored = row_text(columns[field.name].sql for field in fields)
        staged = row_text(self._values(fields))
        if self._layout.key:
            equal = (
                columns[f.name].equals(edits.column(records.value(f.attnum)), f) for f in fields
            )
            # A repair removes keys of the past, and a live row may spell an equal one differently.
            is_plain = all(columns[field.name].bare_type in _ONE_SPELLING for field in fields)
            spelt = "" if is_plain else f"AND ({_ADDED} OR {stored} = {staged})"
            return f"DELETE FROM {rows} t USING {edits.source} WHERE {' AND '.join(equal)} {spelt}"
        if self._layout.is_merged:
            own = [field for field in fields if field.attnum in cdc_columns.MEMBER]
            whose, values = ", ".join(field.name for field in own), ", ".join(self._values(own))
            rows = f"""(SELECT tableoid, ctid, * FROM {rows}
                        WHERE ({whose}) IN (SELECT {values} FROM {edits.source}))"""
        return f"""
            DELETE FROM {self._target.rows} t WHERE (tableoid, ctid) IN (
                SELECT relation, place FROM (
                    SELECT t.tableoid, t.ctid, r.copies - row_number() OVER (PARTITION BY r.number)
                    FROM {rows} t JOIN (
                        SELECT {staged}, count(*), row_number() OVER ()
                        FROM {edits.source} WHERE s.{REMOVED} GROUP BY 1
                    ) AS r (text, copies, number) ON {stored} = r.text
                ) AS equal (relation, place, to_go) WHERE to_go >= 0)
        """

    def insert(self, rows: str | None = None, own: OwnColumns | None = None) -> str:
        """Insert the added ones of these rows, which are the staged ones by default."""
        names = [field.name for field in self._layout.fields]
        values = self._values(self._layout.fields)
        if own:
            names += own.names
            values += [f"s.{alias}" for alias in own.aliases]
        return (
            f"INSERT INTO {self._target.name.sql} ({', '.join(map(quote, names))}) "
            f"OVERRIDING SYSTEM VALUE SELECT {', '.join(values)} "
            f"FROM {rows or self._edits.source} WHERE {_ADDED}"
        )

    def exchange(self, gone: str, own: OwnColumns, moved: Rows | None) -> str:
        """Insert rows that continue one of `gone` with its own values, and others with defaults."""
        soft = cdc_columns.DELETED in self._layout.attnums
        kept = own.kept("gone", self._moves(moved, own.after), soft_deletes=soft)
        identity = row_text(self._values(own.after))
        added = f"(SELECT *, {identity} AS identity FROM {self._edits.source} WHERE {_ADDED})"
        # The planner cannot tell how many rows have gone. A full join is never a nested loop.
        return f"""
            WITH gone AS ({gone}),
            added AS (
                SELECT * FROM ({own_columns.numbered(added)}) a
                FULL JOIN ({kept}) k USING (identity, copy)),
            continued AS ({self.insert("added s", own)} AND s.rank IS NOT NULL AND {_AFTER_DELETE})
            {self.insert("added s")} AND s.rank IS NULL AND {_AFTER_DELETE}
        """

    def _moves(self, moved: Rows | None, fields: Sequence[Field]) -> str | None:
        if not moved:
            return None
        first = row_text(self._values(fields, moved, moves.first_key))
        last = row_text(self._values(fields, moved))
        return f"SELECT {first} AS identity, {last} AS destination, {REMOVED} FROM {moved.source}"

    def _values(
        self,
        fields: Iterable[Field],
        staged: Rows | None = None,
        name_of: Callable[[int], str] = records.value,
    ) -> list[str]:
        """Rows values, in the types of the table's columns."""
        column = (staged or self._edits).column
        return [self._target.columns[f.name].cast(column(name_of(f.attnum)), f) for f in fields]
