"""Everything that the pipeline needs of the server, checked without changing anything."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Identity
from airflow_provider_pglogical.postgres.connection import Connection, major, scalar
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.protocol.startup import PGOUTPUT
from airflow_provider_pglogical.source.problems import FEW, Problem, Statement, script, summarised
from airflow_provider_pglogical.source.slot import Slot

_SERVER = """
    SELECT current_setting('wal_level') AS wal_level,
           current_setting('max_replication_slots')::int AS max_slots,
           (SELECT count(*) FROM pg_replication_slots) AS slots,
           current_setting('max_wal_senders')::int AS max_senders,
           pg_is_in_recovery() AS standby,
           (SELECT setting FROM pg_settings WHERE name = 'output_plugin_libraries') AS plugins,
           EXISTS (SELECT FROM pg_roles
                   WHERE rolname = current_user AND (rolreplication OR rolsuper)
                      OR rolname = 'rds_replication' AND pg_has_role(oid, 'MEMBER')
           ) AS may_replicate
"""
_ROLE = "SELECT quote_ident(current_user)"
# The minor versions of May 2025. Before them, the server can miss that a table was published, and
# pg_replication_slot_advance can move catalog_xmin too far.
_FIXED_IN = {13: 21, 14: 18, 15: 13, 16: 9, 17: 5}
_INACCESSIBLE = """
    SELECT * FROM (
        SELECT c.oid, row_security_active(c.oid) AS hidden,
               has_schema_privilege(relnamespace, 'USAGE') AS usable, (
                   SELECT bool_and(has_column_privilege(c.oid, attnum, 'SELECT')) FROM pg_attribute
                   WHERE attrelid = c.oid AND attname = ANY(columns)) AS readable
        FROM jsonb_to_recordset(%s) AS wanted (leaves oid[], columns name[]), unnest(leaves) leaf
        JOIN pg_class c ON c.oid = leaf
    ) access WHERE hidden OR NOT usable OR readable IS NOT TRUE
"""
# The schemas in which a grant on all tables would open no others than these.
_WHOLE_SCHEMAS = """
    SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT has_table_privilege(c.oid, 'SELECT')
    GROUP BY nspname
    HAVING count(*) > %(few)s
       AND bool_and(coalesce(pg_partition_root(c.oid), c.oid) IN (SELECT unnest(%(tables)s::oid[])))
"""


@dataclass(frozen=True)
class Findings:
    """What the checks have to say, by how much of the pipeline each thing stops."""

    server: list[str]  # these stop everything
    publishing: list[str]  # these keep tables from being added
    tables: list[tuple[str, Problem]]  # each stops one table
    exclusions: list[str]  # these stop nothing, but may mean that too much is copied
    warnings: list[str]

    @property
    def all(self) -> list[str]:
        return self.server + self.publishing + summarised(self.tables)


def server_problems(connection: Connection, pipeline: Pipeline, new_slots: int) -> Iterator[str]:
    server, role = connection.execute(_SERVER).fetchall()[0], scalar(connection, _ROLE)
    if major(connection) < (16 if server.standby else 13):
        yield (
            f"The server is PostgreSQL {major(connection)}. Version 13 is needed, and 16 for a "
            "standby. Upgrade it, or connect to the primary."
        )
    if pipeline.failover and major(connection) < 17:
        yield f"failover needs PostgreSQL 17, and this is {major(connection)}. Turn it off."
    if server.wal_level != "logical":
        yield _setting(f"wal_level is {server.wal_level}, not logical", "wal_level = logical")
    if new_slots and server.slots + new_slots > server.max_slots:
        yield _setting(
            f"{server.slots} of {server.max_slots} replication slots are taken, and the pipeline "
            "needs one of its own and one for a moment at each snapshot",
            f"max_replication_slots = {server.slots + new_slots + 2}",
        )
    if not server.max_senders:
        yield _setting("max_wal_senders is 0, and the pipeline needs one", "max_wal_senders = 10")
    if not server.may_replicate:
        yield f"Role {role} may not replicate. Have a DBA run: ALTER ROLE {role} REPLICATION;"
    for plugin in {PGOUTPUT, pipeline.plugin.kind} if server.plugins is not None else ():
        if plugin not in server.plugins:
            plugins = ", ".join(filter(None, [server.plugins, plugin]))
            yield (
                f"output_plugin_libraries lacks {plugin}. Have a DBA run: "
                f"ALTER SYSTEM SET output_plugin_libraries = {plugins}; SELECT pg_reload_conf();"
            )


def is_outdated(connection: Connection) -> bool:
    """Whether the server lacks the fixes of `_FIXED_IN`."""
    version, minor = divmod(connection.info.server_version, 10000)
    return minor < _FIXED_IN.get(version, 0)


def misses_new_tables(connection: Connection, pipeline: Pipeline) -> bool:
    """Whether the server can fail to send the changes of a table that has just been published.

    A transaction that was open while the table was added leaves it cached as unpublished, for the
    rest of the read in which that transaction is decoded.
    """
    return pipeline.plugin.kind == PGOUTPUT and is_outdated(connection)


def server_warnings(connection: Connection, pipeline: Pipeline) -> Iterator[str]:
    if misses_new_tables(connection, pipeline):
        version, minor = divmod(connection.info.server_version, 10000)
        yield (
            f"PostgreSQL {version}.{minor} can leave out the first changes of a table that is "
            "published while other transactions write. The table's base makes up for that in a "
            f"mirror, and a changelog gets a gap row. Upgrade to {version}.{_FIXED_IN[version]} "
            "or later."
        )


def _setting(problem: str, assignment: str) -> str:
    return f"{problem}. Have a DBA run this and restart the server: ALTER SYSTEM SET {assignment};"


def slot_problems(
    connection: Connection, pipeline: Pipeline, identity: Identity | None, slot: Slot | None
) -> Iterator[str]:
    if slot and (slot.plugin, slot.database) != (pipeline.plugin.kind, connection.info.dbname):
        yield (
            f"Slot {slot.name} is for plugin {slot.plugin} on database {slot.database}, not "
            f"{pipeline.plugin.kind} on {connection.info.dbname}. Choose another slot_name."
        )
    elif slot and not identity and not pipeline.adopt_slot:
        yield (
            f"Slot {slot.name} exists, but the log at {pipeline.log_uri} does not record it, so it "
            "is someone else's. Choose another slot_name, or take it over with adopt_slot=True."
        )


def access_problems(connection: Connection, tables: Sequence[Definition]) -> dict[str, Problem]:
    """What would stop, or shorten, a snapshot of each table, with every grant that it lacks."""
    wanted = [
        {"leaves": [leaf.oid for leaf in each.leaves], "columns": [c.name for c in each.mirrored]}
        for each in tables
    ]
    rows = connection.execute(_INACCESSIBLE, [json.dumps(wanted, ensure_ascii=False)])
    found, problems = {row.oid: row for row in rows}, {}
    if not found:
        return {}
    role, asked = scalar(connection, _ROLE), {"few": FEW, "tables": [each.oid for each in tables]}
    whole = {row.nspname for row in connection.execute(_WHOLE_SCHEMAS, asked)}
    for table in tables:
        leaves = {TableName.parse(e.name): found[e.oid] for e in table.leaves if e.oid in found}
        if leaves:
            problems[table.name] = _access_problem(role, leaves, whole)
    return problems


def _access_problem(role: str, leaves: dict[TableName, Any], whole_schemas: set[str]) -> Problem:
    own, plural, sql = [], [], []
    if closed := [name for name, row in leaves.items() if not (row.usable and row.readable)]:
        more = f" and {len(closed) - 1} more of its partitions" if closed[1:] else ""
        own.append(f"Role {role} may not read {closed[0]}{more}.")
        plural.append(f"Role {role} may not read them.")
    to = f" TO {role}"
    if schemas := tuple(quote(name.schema) for name, row in leaves.items() if not row.usable):
        sql.append(Statement("GRANT USAGE ON SCHEMA ", schemas, to))
    for name in (name for name, row in leaves.items() if not row.readable):
        if name.schema in whole_schemas:
            sql.append(
                Statement("GRANT SELECT ON ALL TABLES IN SCHEMA ", (quote(name.schema),), to)
            )
        else:
            sql.append(Statement("GRANT SELECT ON ", (name.sql,), to))
    if any(row.hidden for row in leaves.values()):
        own.append("Row-level security would hide rows from its snapshot.")
        plural.append("Row-level security would hide rows from their snapshots.")
        sql.append(Statement(f"ALTER ROLE {role} BYPASSRLS"))
    run = "Have a DBA run:"
    return Problem(" ".join([*own, run, script(sql)]), " ".join([*plural, run]), tuple(sql))
