"""The node and the replication sets of the pglogical extension."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Identity
from airflow_provider_pglogical.postgres.connection import Connection, literal, scalar
from airflow_provider_pglogical.source.advice import Problem, Statement, script
from airflow_provider_pglogical.source.catalog import Class
from airflow_provider_pglogical.source.publishing.publisher import (
    Command,
    Cover,
    Coverage,
    Publisher,
    Wanted,
    inserts_name,
)

_LOCAL_SETS = """
    pglogical.replication_set s JOIN pglogical.local_node ON node_id = set_nodeid
    WHERE set_name = ANY(%s)
"""
_MEMBERS = f"""
    SELECT set_reloid::oid AS oid, s.xmin::text AS set_version, t.xmin::text AS version,
           set_name, set_att_list AS columns, replicate_insert,
           set_row_filter IS NOT NULL AS filtered,
           replicate_insert AND replicate_update AND replicate_delete
               AND replicate_truncate AS complete
    FROM pglogical.replication_set_table t, {_LOCAL_SETS} AND t.set_id = s.set_id
    ORDER BY s.set_id
"""
_READABLE = """
    SELECT has_schema_privilege(n.oid, 'USAGE') AND bool_and(has_table_privilege(c.oid, 'SELECT'))
    FROM pg_namespace n JOIN pg_class c ON relnamespace = n.oid
    WHERE nspname = 'pglogical'
      AND relname IN ('local_node', 'replication_set', 'replication_set_table')
    GROUP BY n.oid
"""
_INSERTS = "replicate_update := false, replicate_delete := false"


def own_names(connection: Connection, pipeline: str) -> list[str]:
    """The sets to ask for, where the pipeline names none. They may be newer than the changes."""
    return [pipeline, "ddl_sql", *_present(connection, [inserts_name(pipeline)])]


def _present(connection: Connection, names: list[str]) -> set[str]:
    if not scalar(connection, _READABLE):
        return set()
    rows = connection.execute(f"SELECT set_name FROM {_LOCAL_SETS}", [names])
    return {row.set_name for row in rows}


class ReplicationSet(Publisher):
    """The replication sets through which pglogical sends the pipeline's tables."""

    noun = "replication set"
    blocks_writers = True

    def present(self) -> set[str]:
        return _present(self.connection, self._all_names)

    def lacks_node(self) -> bool:
        return not scalar(self.connection, "SELECT count(*) FROM pglogical.local_node")

    def problems(self, tables: Sequence[Definition]) -> list[str]:
        readable = scalar(self.connection, _READABLE)
        if readable is None:
            return [
                "This database lacks the pglogical extension. Have a DBA add pglogical to "
                "shared_preload_libraries, restart the server, and run: CREATE EXTENSION pglogical;"
            ]
        if not readable:
            role = scalar(self.connection, "SELECT quote_ident(current_user)")
            return [
                f"Role {role} cannot read pglogical's catalogs. Have a DBA run: GRANT USAGE ON "
                f"SCHEMA pglogical TO {role}; "
                f"GRANT SELECT ON ALL TABLES IN SCHEMA pglogical TO {role};"
            ]
        return [
            f"There is no replication set {name!r}. Have a DBA run: "
            f"SELECT pglogical.create_replication_set({literal(name)});"
            for name in sorted(set() if self.owned else set(self.names) - self.existing())
        ]

    def cover(self) -> Cover:
        members = defaultdict(list)
        for row in self._members():
            version = self.first_version(row.oid, row.version) if row.columns else row.version
            members[row.oid].append(row._replace(version=f"{row.set_version}+{version}"))

        def cover(ancestry: Sequence[Class], options: Table) -> Coverage:
            leaf, planned = ancestry[0], self.planned(ancestry, options)
            rows, problem = members.get(leaf.oid, []), planned.problem
            unpublished = not (rows or problem)
            if options.append_only and not any(row.replicate_insert for row in rows):
                problem = self._without_inserts(leaf.name)
            elif not (options.append_only or any(row.complete for row in rows)):
                add = (Statement(_call("add", self.names[0], literal(leaf.name.sql))),)
                text = "in no replication set that sends every kind of change. Have a DBA run:"
                problem = problem or Problem(
                    f"{leaf.name} is {text} {script(add)}", f"They are {text}", add
                )
            elif any(row.filtered for row in rows):
                problem = Problem(
                    "pglogical sends nothing when a row leaves its row filter. Remove that."
                )
            lists = [row.columns for row in rows if row.columns]
            return planned._replace(
                # Rows name their table, so one that was renamed for a time may have lost some.
                version=" ".join([leaf.name_version, *(row.version for row in rows)]),
                columns=frozenset().union(*lists) if lists else None,
                problem=problem,
                unpublished=unpublished,
            )

        return cover

    def planned(self, ancestry: Sequence[Class], options: Table) -> Coverage:
        leaf = ancestry[0]
        problem = Problem(
            f"pglogical cannot follow {leaf.name} under REPLICA IDENTITY FULL. "
            "Give it a primary key and the default identity, or use PgOutput()."
        )
        misfit = (
            "It has a where, but pglogical sends nothing when a row leaves its row filter. "
            "Remove the where, or use PgOutput()."
        )
        return Coverage(
            generated=True,
            problem=problem if leaf.identity == "f" and not options.append_only else None,
            misfit=misfit if options.where else None,
            lists_identity=leaf.identity != "f",
            allows_full=False,
        )

    def commands(self, tables: Sequence[Wanted], leave: Sequence[Definition]) -> list[Command]:
        name, commands = literal(self.names[0]), []
        if self.lacks_node():
            # Subscribers would use the DSN. There are none.
            commands.append(Command(f"SELECT pglogical.create_node({name}, 'dbname=unused')"))
        if not self.existing():
            commands.append(Command(f"SELECT pglogical.create_replication_set({name})"))
        if self.inserts not in self.present() and any(e.definition.append_only for e in tables):
            commands.append(Command(_create_for_inserts(self.inserts)))
        staying = {leaf.oid for t in (*leave, *(e.definition for e in tables)) for leaf in t.leaves}
        members = defaultdict(list)
        for row in self._members():
            members[row.oid].append(row)
        commands += [Command(_removal(r)) for oid in members.keys() - staying for r in members[oid]]
        for table, columns, *_ in tables:
            home = self.inserts if table.append_only else self.names[0]
            listed = ", ".join(map(literal, sorted(columns or ())))
            option = f", columns := ARRAY[{listed}]" if listed else ""
            for leaf in table.leaves:
                rows = members[leaf.oid]
                now = {row.set_name: frozenset(row.columns or ()) or None for row in rows}
                if now != {home: columns}:
                    add = _call("add", home, literal(TableName.parse(leaf.name).sql) + option)
                    old = now.get(home) if len(now) == 1 else None
                    longer = old and columns and old < columns
                    sql = "; ".join([*map(_removal, rows), add])
                    commands.append(Command(sql, table if longer else None))
        return commands

    def member_version(self, oid: int) -> str | None:
        return next((row.version for row in self._members() if row.oid == oid), None)

    def drop(self, name: str, identity: Identity) -> None:
        if name in self.present():
            self.connection.execute("SELECT pglogical.drop_replication_set(%s)", [name])
        others = """
            SELECT EXISTS (SELECT FROM pglogical.replication_set_table)
                OR EXISTS (SELECT FROM pglogical.subscription)
                OR EXISTS (SELECT FROM pg_replication_slots
                           WHERE plugin = 'pglogical_output' AND database = current_database())
        """
        if identity.owns_node and not (self.present() or scalar(self.connection, others)):
            self.connection.execute("SELECT pglogical.drop_node(%s, true)", [identity.pipeline])

    def _members(self) -> list[Any]:
        if not scalar(self.connection, _READABLE):
            return []
        return self.connection.execute(_MEMBERS, [self._all_names]).fetchall()

    def _without_inserts(self, leaf: TableName) -> Problem:
        if self.owned:
            text = "in no replication set yet, and the slot step's log says why."
            return Problem(f"{leaf} is {text}", f"They are {text}")
        create = [] if self.inserts in self.present() else [_create_for_inserts(self.inserts)]
        sql = tuple(map(Statement, [*create, _call("add", self.inserts, literal(leaf.sql))]))
        unnamed = self._named and self.inserts not in self.names
        then = f" Then add {self.inserts!r} to replication_sets." if unnamed else ""
        text = "in no replication set that sends inserts."
        return Problem(
            f"{leaf} is {text} Have a DBA run: {script(sql)}{then}",
            f"They are {text}{then.replace('Then', 'After the following,', 1)} Have a DBA run:",
            sql,
        )


def _create_for_inserts(name: str) -> str:
    return f"SELECT pglogical.create_replication_set({literal(name)}, {_INSERTS})"


def _removal(member: Any) -> str:
    return _call("remove", member.set_name, f"{member.oid}::regclass")


def _call(verb: str, name: str, arguments: str) -> str:
    return f"SELECT pglogical.replication_set_{verb}_table({literal(name)}, {arguments})"
