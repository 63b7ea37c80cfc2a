"""Settle the plugin's parameters against this server and these tables."""

from collections.abc import Iterable
from dataclasses import replace

import psycopg

from airflow_provider_pglogical.config.pipeline import PgLogical, PgOutput
from airflow_provider_pglogical.errors import PglogicalError, ProtocolError
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Negotiation
from airflow_provider_pglogical.log.log import AGREEMENT, Log
from airflow_provider_pglogical.postgres.connection import (
    Connection,
    Database,
    major,
    raw_encoding,
    scalar,
)
from airflow_provider_pglogical.protocol import startup
from airflow_provider_pglogical.protocol.binary import PRINTERS
from airflow_provider_pglogical.protocol.messages import Startup
from airflow_provider_pglogical.protocol.startup import PGLOGICAL, PGOUTPUT, Agreement
from airflow_provider_pglogical.source import standbys
from airflow_provider_pglogical.source.publishing import publication, replication_set
from airflow_provider_pglogical.source.slot import Slot, flushed_lsn
from airflow_provider_pglogical.source.transports import peek_call
from airflow_provider_pglogical.source.window_reader import require_acceptable


def propose(
    connection: Connection, name: str, plugin: PgOutput | PgLogical, tables: Iterable[Definition]
) -> Agreement:
    """What to ask for. Whatever the server or a column rules out is left out, with a note."""
    if isinstance(plugin, PgOutput):
        agreement = _pgoutput(connection, plugin, name)
    else:
        agreement = _pglogical(connection, plugin, name)
    inexact = (
        f"column {column.name!r} of {table.name} is {column.type_sql}, which is read as text only"
        for table in tables
        for column in table.mirrored
        if column.is_array or column.base_oid not in PRINTERS
    )
    reason = agreement.binary and next(inexact, None)
    return in_text(agreement, reason) if reason else agreement


def settled(connection: Connection, log: Log, proposal: Agreement) -> Agreement | None:
    """What came of this proposal when it was last put to this server, if it has been."""
    last, version = log.read_replaceable(Negotiation, AGREEMENT), connection.info.server_version
    same = last and (last.server_version, last.proposal) == (version, proposal)
    return last.agreement if last and same else None


def in_text(agreement: Agreement, reason: str) -> Agreement:
    asked = {key: value for key, value in agreement.parameters.items() if key != "binary"}
    if agreement.plugin == PGLOGICAL:
        asked["binary.want_binary_basetypes"] = "f"
    notes = (*agreement.notes, f"binary is off: {reason}")
    return replace(agreement, parameters=asked, binary=False, notes=notes)


def _pgoutput(connection: Connection, plugin: PgOutput, default: str) -> Agreement:
    switches = ("binary", "messages", "streaming", "two_phase")
    wanted = {name: "on" for name in switches if getattr(plugin, name)}
    if plugin.origin == "none" and major(connection) >= 16:
        wanted["origin"] = "none"  # older servers send all, and the client filters
    names = plugin.publications or publication.own_names(connection, default)
    asked, refused = startup.pgoutput_parameters(major(connection), names, wanted)
    return Agreement(
        PGOUTPUT,
        asked,
        raw_encoding(connection),
        binary="binary" in asked,
        local_only=plugin.origin == "none",
        notes=tuple(
            f"{name} is off: it needs PostgreSQL {startup.PGOUTPUT_OPTIONS[name][0]}, "
            f"and this is {major(connection)}"
            for name in refused
        ),
    )


def _pglogical(connection: Connection, plugin: PgLogical, default: str) -> Agreement:
    encoding = connection.info.parameter_status("server_encoding") or "UTF8"
    asked = startup.pglogical_parameters(
        connection.info.server_version,
        encoding,
        plugin.replication_sets or replication_set.own_names(connection, default),
        binary=plugin.binary,
        local_only=plugin.origin == "none",
    )
    codec = "utf-8" if encoding in ("UTF8", "SQL_ASCII") else _codec(connection, encoding)
    return Agreement(
        PGLOGICAL, asked, raw_encoding(connection), codec, plugin.binary, plugin.origin == "none"
    )


def _codec(connection: Connection, encoding: str) -> str:
    """pglogical never converts text. psycopg knows Python's name for each encoding."""
    try:
        with connection.transaction():
            connection.execute("SET LOCAL client_encoding = %s", [encoding])
            return connection.info.encoding
    except psycopg.NotSupportedError:
        raise PglogicalError(
            f"pglogical sends text in {encoding}, which Python cannot decode. Use PgOutput()."
        ) from None


def confirm(database: Database, slot: Slot, agreement: Agreement) -> Agreement:
    """Put the proposal to the plugin. Nothing is consumed."""
    with database.connect() as connection:
        if agreement.plugin == PGOUTPUT:
            standbys.wait_for(connection, slot.name, slot.confirmed_lsn)
            call = peek_call(slot.name, agreement, slot.confirmed_lsn, 1)
            scalar(connection, f"SELECT count(*) FROM {call}")
            return agreement
        # The startup message comes with the first transaction, so make sure that there is one.
        connection.execute("SET synchronous_commit = local")
        connection.execute("SELECT pg_logical_emit_message(true, 'airflow-provider-pglogical', '')")
        standbys.wait_for(connection, slot.name, flushed_lsn(connection))
        first = scalar(
            connection, f"SELECT data FROM {peek_call(slot.name, agreement, None, 1)} LIMIT 1"
        )
    startup = agreement.dialect.parse(first or b"")
    if not isinstance(startup, Startup):
        raise ProtocolError("the startup message must come first", first[:1], 0, slot.confirmed_lsn)
    require_acceptable(agreement, startup.answer)
    if agreement.binary and startup.answer.get("binary.binary_basetypes") != "t":
        return confirm(database, slot, in_text(agreement, "the server did not grant it"))
    return answered(agreement, startup)


def answered(agreement: Agreement, startup: Startup | None) -> Agreement:
    if startup is None:
        return agreement
    answer = {key: value for key, value in startup.answer.items() if key != "walsender_pid"}
    return replace(agreement, answer=answer)
