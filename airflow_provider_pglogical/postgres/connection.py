"""Connections whose settings are fixed, so that no server or role setting shapes a value."""

import contextlib
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

import psycopg
from psycopg.rows import namedtuple_row

from airflow_provider_pglogical.errors import PglogicalError, TransientError

Connection = psycopg.Connection[Any]

_SETTINGS = {
    "DateStyle": "ISO, YMD",
    "TimeZone": "UTC",
    "IntervalStyle": "postgres",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "lc_monetary": "C",
    "array_nulls": "on",
    "xmloption": "content",
    "search_path": "pg_catalog",
    "quote_all_identifiers": "off",
    "standard_conforming_strings": "on",
    "row_security": "off",  # a policy then raises an error, instead of hiding rows
    "default_transaction_isolation": "read committed",
    "default_transaction_read_only": "off",
    "statement_timeout": "0",
    "transaction_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    "lock_timeout": "1min",
    "jit": "off",
    # A machine that vanishes must not keep its locks for the two hours that servers wait.
    "tcp_keepalives_idle": "30",
    "tcp_keepalives_interval": "10",
    "tcp_keepalives_count": "6",
}
_DEFAULTS: dict[str, Any] = {
    "connect_timeout": 30,
    "keepalives_idle": 60,
    "fallback_application_name": "airflow-provider-pglogical",
}
_REFUSALS = re.compile(
    "authentication failed|does not exist|pg_hba|certificate|permission denied|must be superuser"
    "|no password|token has expired|not permitted|invalid|does not support SSL"
)
_BAD_LOGIN = re.compile("authentication failed|token has expired")
_NAMES = re.compile(r""""[^"]*"|'[^']*'""")  # of hosts, roles and files, which may say anything
_POOLER_REFUSAL = "unsupported startup parameter"  # as PgBouncer words it
_BACKEND = "SELECT pg_catalog.pg_backend_pid()"
_DROP_TEMPORARY_SLOTS = """
    SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots
    WHERE temporary AND active_pid = pg_backend_pid()
"""
_TRANSIENT_STATES = ("08", "25006", "40", "53", "55006", "55P03", "57", "58")


@dataclass(frozen=True)
class Database:
    """A way to connect to one database.

    `parameters` are libpq's. They are asked for at each connection, as tokens expire. After a
    refused login, `renew` is called to bring them up to date, and they are tried once more.
    """

    conn_id: str
    parameters: Callable[[], dict[str, Any]] = field(repr=False)
    renew: Callable[[], None] | None = field(default=None, repr=False)

    @classmethod
    def fixed(cls, conn_id: str, parameters: dict[str, Any]) -> "Database":
        return cls(conn_id, partial(dict, parameters))

    def remembered(self) -> "Database":
        """For many connections in a row: it asks for the parameters again only after a refusal."""
        last = [self.parameters()]
        return Database(self.conn_id, lambda: last[-1], lambda: last.append(self.parameters()))

    @contextlib.contextmanager
    def connect(self, *, replication: bool = False, encoding: str = "UTF8") -> Iterator[Connection]:
        try:
            with contextlib.ExitStack() as stack:
                connection = stack.enter_context(self._connected(replication))
                # A proxy makes up the process ID that it reports at the login.
                if scalar(connection, _BACKEND) != connection.info.backend_pid:
                    self._require_own_backend(connection)
                    stack.callback(_drop_temporary_slots, connection)
                _fix_settings(connection, encoding)
                yield connection
        except psycopg.Error as error:
            raise explained(error, self.conn_id) from None

    def _connected(self, replication: bool) -> contextlib.closing[Connection]:
        try:
            return contextlib.closing(self._open(replication))
        except psycopg.Error as error:
            said = " ".join(str(error).split())
            if _POOLER_REFUSAL in said:
                raise self._pooled(f"which refuses it: {said}") from None
            said += "" if said.endswith((".", "?")) else "."
            refused = _REFUSALS.search(_NAMES.sub("", said))
            raise (PglogicalError if refused else TransientError)(
                f"Could not connect with connection {self.conn_id!r}: {said} Check its host, "
                "port, database, login and password, and that the server is up."
            ) from None

    def _require_own_backend(self, connection: Connection) -> None:
        """Refuse a pooler that lends one backend to several clients, before anything is set.

        No pooler tells its mode, so two connections take turns. Whichever idle backend it picks,
        one of them soon gets the other's, or a second one.
        """
        with self._connected(replication=False) as other:
            turns = [connection, connection, other, other] * 4
            seen = {(each is other, scalar(each, _BACKEND)) for each in turns}
        if len(seen) != 2 or len({backend for _, backend in seen}) != 2:
            raise self._pooled(
                "in transaction or statement mode. Other clients would get the pipeline's "
                "settings and locks"
            )

    def _pooled(self, how: str) -> PglogicalError:
        return PglogicalError(
            f"Connection {self.conn_id!r} leads to a connection pooler, such as PgBouncer, {how}. "
            "Give it the host and port of PostgreSQL itself."
        )

    def _open(self, replication: bool) -> Connection:
        def attempt() -> Connection:
            ours = {"client_encoding": "UTF8", "replication": "database" if replication else None}
            parameters: dict[str, Any] = _DEFAULTS | self.parameters() | ours
            return psycopg.connect(
                **parameters,
                autocommit=True,
                prepare_threshold=None,
                cursor_factory=psycopg.ClientCursor,
                row_factory=namedtuple_row,
            )

        try:
            return attempt()
        except psycopg.OperationalError as error:
            if not (self.renew and _BAD_LOGIN.search(str(error))):
                raise
        self.renew()
        return attempt()


def _fix_settings(connection: Connection, encoding: str) -> None:
    connection.execute(
        "SELECT pg_catalog.set_config(name, value, false)"
        " FROM unnest(%s::text[], %s::text[]) AS wanted (name, value)"
        " WHERE pg_catalog.current_setting(name, true) IS NOT NULL",
        [list(_SETTINGS), list(_SETTINGS.values())],
    )
    # A killed task's query then stops too. Not every server or platform has the setting.
    with contextlib.suppress(psycopg.errors.UndefinedObject, psycopg.errors.InvalidParameterValue):
        connection.execute("SET client_connection_check_interval = '2s'")
    if encoding != "UTF8":
        connection.execute("SET client_encoding = %s", [encoding])


def _drop_temporary_slots(connection: Connection) -> None:
    """A pooler in session mode keeps the backend, and its DISCARD ALL leaves these alone."""
    with contextlib.suppress(psycopg.Error):  # it closes a backend that is still busy
        connection.execute(_DROP_TEMPORARY_SLOTS)


def is_transient(error: psycopg.Error) -> bool:
    if error.diag.source_function == "ImportSnapshot":  # its exporter's connection was lost
        return True
    return (error.sqlstate or "08006").startswith(_TRANSIENT_STATES)


def _quotes_a_value(error: psycopg.Error) -> bool:
    state = error.sqlstate or ""
    return state.startswith("22") and state not in ("22012", "22021", "22023")


def _from_a_function(error: psycopg.Error) -> bool:
    """A trigger's or a constraint's own `RAISE` may say anything of the row."""
    return error.diag.source_function == "exec_stmt_raise"


def answer(error: psycopg.Error) -> str:
    """What the server said, but never a row's value."""
    said = error.diag.message_primary or " ".join(str(error).split())
    said = type(error).__name__ if _quotes_a_value(error) or _from_a_function(error) else said
    return f"{said} (SQLSTATE {error.sqlstate or '08006'})"


def explained(error: psycopg.Error, conn_id: str) -> PglogicalError:
    server = f"The server of connection {conn_id!r}"
    if _quotes_a_value(error):
        return PglogicalError(
            f"{server} refused a value: {answer(error)}; its log shows which. Make the column's "
            "type there hold it, as by adding an enum's new label."
        )
    if is_transient(error):
        return TransientError(f"{server} answered: {answer(error)}. This may pass: retry.")
    if _from_a_function(error):
        return PglogicalError(
            f"{server} ran a function that raised an error, as a trigger may: {answer(error)}. "
            "The server's log has its text. Mend or disable what calls that function."
        )
    advice = error.diag.message_hint or "`airflow pglogical check FILE` lists what is needed."
    return PglogicalError(
        f"{server} answered: {answer(error)}. A retry will not mend this. {advice}"
    )


def scalar(connection: Connection, query: str, *values: object) -> Any:
    row = connection.execute(query, values or None).fetchone()
    return row[0] if row else None


def major(connection: Connection) -> int:
    return connection.info.server_version // 10000


def raw_encoding(connection: Connection) -> str:
    """The client encoding for reading values. SQL_ASCII may hold bytes that nothing converts."""
    unconverted = connection.info.parameter_status("server_encoding") == "SQL_ASCII"
    return "SQL_ASCII" if unconverted else "UTF8"


def literal(text: object) -> str:
    """Quote for the commands that take no parameters: COPY, DDL and the replication protocol."""
    return "'" + str(text).replace("'", "''") + "'"


def set_lock_timeout(connection: Connection, timeout: timedelta) -> None:
    connection.execute("SET lock_timeout = %s", [max(1, timeout // timedelta(milliseconds=1))])


def try_lock(connection: Connection, *names: str) -> bool:
    """Take an advisory lock, which ends with the connection and so with a killed task."""
    return bool(scalar(connection, "SELECT pg_try_advisory_lock(%s, %s)", *lock_keys(*names)))


def lock_keys(*names: str) -> list[int]:
    return [zlib.crc32(text.encode()) >> 1 for text in ("pglogical " + names[0], repr(names))]


@contextlib.contextmanager
def one_snapshot(connection: Connection, snapshot: str | None = None) -> Iterator[None]:
    with connection.transaction():
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        if snapshot:
            connection.execute("SET TRANSACTION SNAPSHOT %s", [snapshot])
        yield
