"""The node and the replication sets of the pglogical extension."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Identity
from airflow_provider_pglogical.postgres.connection import Connection, literal, scalar
from airflow_provider_pglogical.source.catalog import Class
from airflow_provider_pglogical.source.problems import Problem, Statement, script, shared
from airflow_provider_pglogical.source.publishing.publisher import (
    Cover,
    Coverage,
    Publisher,
    inserts_name,
)

_LOCAL_SETS = """
    pglogical.replication_set s JOIN pglogical.local_node ON node_id = set_nodeid
    WHERE set_name = ANY(%s)
"""
_MEMBERS = f"""
    SELECT set_reloid::oid AS relid, s.xmin::text AS set_version, t.xmin::text AS version,
           set_name AS home, set_att_list AS columns, NULL AS declared, replicate_insert,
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
_CREATE_FOR_INSERTS = (
    "SELECT pglogical.create_replication_set({}, "
    "replicate_update := false, replicate_delete := false)"
)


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
            version = self._first_version(row.relid, row.version) if row.columns else row.version
            members[row.relid].append(row._replace(version=f"{row.set_version}+{version}"))

        def cover(ancestry: Sequence[Class], options: Table) -> Coverage:
            leaf, planned = ancestry[0], self.planned(ancestry, options)
            rows, problem = members.get(leaf.oid, []), planned.problem
            unpublished = not (rows or problem)
            if options.append_only and not any(row.replicate_insert for row in rows):
                problem = self._without_inserts(leaf.name)
            elif not (options.append_only or any(row.complete for row in rows)):
                state = "in no replication set that sends every kind of change. Have a DBA run:"
                add = Statement(self._addition(self.names[0], leaf.name, [], None))
                problem = problem or shared(leaf.name, state, add)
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

    def _preparations(self, with_inserts: bool) -> Iterator[str]:
        name, present = literal(self.names[0]), self.present()
        if self.lacks_node():  # subscribers would use the DSN, and there are none
            yield f"SELECT pglogical.create_node({name}, 'dbname=unused')"
        if self.names[0] not in present:
            yield f"SELECT pglogical.create_replication_set({name})"
        if with_inserts and self.inserts not in present:
            yield _CREATE_FOR_INSERTS.format(literal(self.inserts))

    def _addition(self, home: str, table: TableName, columns: list[str], where: str | None) -> str:
        option = f", columns := ARRAY[{', '.join(map(literal, columns))}]" if columns else ""
        arguments = f"{literal(home)}, {literal(table.sql)}{option}"
        return f"SELECT pglogical.replication_set_add_table({arguments})"

    def _removal(self, member: Any) -> str:
        arguments = f"{literal(member.home)}, {member.relid}::regclass"
        return f"SELECT pglogical.replication_set_remove_table({arguments})"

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
            return shared(leaf, "in no replication set yet, and the slot step's log says why.")
        sql: tuple[Statement, ...] = (Statement(self._addition(self.inserts, leaf, [], None)),)
        if self.inserts not in self.present():
            sql = (Statement(_CREATE_FOR_INSERTS.format(literal(self.inserts))), *sql)
        unnamed = self._named and self.inserts not in self.names
        then = f" Then add {self.inserts!r} to replication_sets." if unnamed else ""
        text = "in no replication set that sends inserts."
        return Problem(
            f"{leaf} is {text} Have a DBA run: {script(sql)}{then}",
            f"They are {text}{then.replace('Then', 'After the following,', 1)} Have a DBA run:",
            sql,
        )
