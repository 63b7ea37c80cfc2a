"""Publications, for pgoutput."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Identity
from airflow_provider_pglogical.postgres.connection import Connection, major, scalar
from airflow_provider_pglogical.protocol.identifiers import quote, spell
from airflow_provider_pglogical.source.catalog import Class
from airflow_provider_pglogical.source.problems import Problem, Statement, abridged, script, shared
from airflow_provider_pglogical.source.publishing import replica_identity, row_filters
from airflow_provider_pglogical.source.publishing.publication_rules import Rules
from airflow_provider_pglogical.source.publishing.publisher import (
    Command,
    Cover,
    Coverage,
    Publisher,
    Wanted,
    inserts_name,
)

_PUBLICATIONS = """
    SELECT oid, pubname, xmin::text AS version, puballtables, pubviaroot,
           pubinsert, pubupdate, pubdelete, pubtruncate,
           to_jsonb(p) ->> 'pubgencols' = 's' AS generated, quote_ident(pubname) AS sql
    FROM pg_publication p WHERE pubname = ANY(%s) ORDER BY oid
"""
_MEMBERS = """
    SELECT r.oid, pubname AS home, prrelid AS relid, r.xmin::text AS version,
           prrelid::regclass::text AS name, NULL AS declared, {}
    FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid WHERE pubname = ANY(%s)
"""
# The text of a row filter cannot be had without a lock on its table.
_SINCE_15 = f"""CASE WHEN prqual IS NOT NULL THEN r.oid::text END AS row_filter,
    {row_filters.COLUMNS} AS filter_columns,
    (SELECT array_agg(attname::text) FROM pg_attribute
     WHERE attrelid = prrelid AND attnum = ANY(prattrs)) AS columns"""
_BEFORE_15 = "NULL AS row_filter, NULL AS columns"
_GENERATED_IN_IDENTITY = """
    SELECT string_agg(DISTINCT c.oid::regclass::text, ', ')
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attgenerated = 's'
    LEFT JOIN pg_index ON indrelid = c.oid AND (indisreplident OR indisprimary)
    WHERE c.oid = ANY(%s::oid[]) AND (relreplident = 'f' OR attnum = ANY(indkey))
"""
# Since 18, REPLICA IDENTITY FULL refuses updates unless generated columns are sent.
_GENERATED = "publish_generated_columns = stored"
_INSERTS = "publish = 'insert, truncate'"
# Up to 17, pgoutput fails on a change that is older than a publication that it is asked for. So the
# one for append-only tables is made with this, and is asked for only once it has been woken.
_DORMANT = "publish = ''"


def own_names(connection: Connection, pipeline: str) -> list[str]:
    """The publications to ask pgoutput for, where the pipeline names none."""
    query = "SELECT pubname FROM pg_publication WHERE pubname = %s AND pubinsert"
    return list(filter(None, [pipeline, scalar(connection, query, inserts_name(pipeline))]))


class Publication(Publisher):
    """The publications through which pgoutput sends the pipeline's tables."""

    noun = "publication"

    def present(self) -> set[str]:
        return {row.pubname for row in self._publications()}

    def problems(self, tables: Sequence[Definition]) -> list[str]:
        missing = [name for name in self.names if name not in self.existing()]
        if not self.owned:
            return [f"There is no publication {n!r}. {self._create(n, tables)}" for n in missing]
        right = "SELECT has_database_privilege(current_database(), 'CREATE')"
        if missing and not scalar(self.connection, right + " AND NOT pg_is_in_recovery()"):
            obstacle = "This role may not create a publication here."
            return [f"{obstacle} {self._create(missing[0], tables)}"]
        edited = [table for table in tables if not table.append_only]
        lacks_inserts = len(edited) < len(tables) and self.inserts not in self.present()
        if lacks_inserts and not scalar(self.connection, right):
            info = self.connection.info
            return [
                "Append-only tables need a second publication, which this role may not create. "
                f"Have a DBA run: GRANT CREATE ON DATABASE {self._sql(info.dbname)} "
                f"TO {self._sql(info.user)};"
            ]
        leaves = [leaf.oid for table in edited for leaf in table.leaves]
        if self.names[0] in self._lacking_generated() and (
            at_risk := scalar(self.connection, _GENERATED_IN_IDENTITY, leaves)
        ):
            return [
                f"Publication {spell(self.names[0])} is older than PostgreSQL 18 and lacks "
                "generated columns, so the application's UPDATE and DELETE fail on "
                f"{at_risk} while published. The next run mends that, or have its owner run: "
                f"ALTER PUBLICATION {self._sql(self.names[0])} SET ({_GENERATED});"
            ]
        members = {(row.home, row.relid) for row in self._members()}
        query = (
            "SELECT oid FROM pg_class WHERE oid = ANY(%s::oid[]) AND pg_has_role(relowner, 'USAGE')"
        )
        own = {row.oid for row in self.connection.execute(query, [[t.oid for t in tables]])}
        foreign = [t for t in tables if t.oid not in own and (self._home(t), t.oid) not in members]
        if not foreign:
            return []
        obstacle = (
            "Only its owner may publish a table, and this role does not own "
            f"{abridged([table.name for table in foreign])}."
        )
        if missing:
            return [f"{obstacle} {self._create(missing[0], tables)}"]
        fixes = (
            f"ALTER PUBLICATION {self._sql(name)} ADD TABLE {self._list(its)};"
            for name in self._all_names
            if (its := [table for table in foreign if self._home(table) == name])
        )
        return [f"{obstacle} Have a DBA run: {' '.join(fixes)}"]

    def filter_problems(self, tables: Sequence[Wanted]) -> dict[str, str]:
        filtered = [each for each in tables if each.where]
        members = {row.relid: row for row in self._members()} if filtered else {}
        found = {each.definition.name: self._filter_problem(each, members) for each in filtered}
        return {name: problem for name, problem in found.items() if problem}

    def _filter_problem(self, wanted: Wanted, members: dict[int, Any]) -> str | None:
        columns, untried = set(), []
        for leaf in wanted.definition.leaves:
            if (row := members.get(leaf.oid)) and row.declared == wanted.where:
                columns.update(row.filter_columns)
            else:
                untried.append(TableName.parse(leaf.name))
        if untried and wanted.where:
            try:
                columns.update(row_filters.try_out(self.connection, untried, wanted.where))
            except PglogicalError as error:
                return str(error)
        outside = {name: columns - identity for name, identity in wanted.identities.items()}
        return None if wanted.definition.append_only else replica_identity.filter_problem(outside)

    def cover(self) -> Cover:
        everything = self._publications()
        members = [
            row._replace(version=self._first_version(row.relid, row.version))
            if row.columns
            else row
            for row in self._members()
        ]
        rules = Rules(self.connection, [e for e in everything if not self._is_dormant(e)], members)

        def cover(ancestry: Sequence[Class], options: Table) -> Coverage:
            skipped = self.inserts if self.owned and not options.append_only else None
            listings = [e for e in rules.listings(ancestry) if e.publication.pubname != skipped]
            misfit = self._refusal(options)
            if not listings:
                return Coverage(
                    generated=any(each.generated for each in everything),
                    problem=self._unpublished(ancestry[-1].name, options, everything),
                    unpublished=True,
                    misfit=misfit,
                )
            if self.owned and not misfit and any(e.where != options.where for e in listings):
                misfit = (
                    "Its where is not yet the filter that is published, and the slot step's log "
                    "says why. Until it is, its sinks wait."
                )
            return rules.combined(listings, append_only=options.append_only)._replace(misfit=misfit)

        return cover

    def planned(self, ancestry: Sequence[Class], options: Table) -> Coverage:
        return Coverage(generated=major(self.connection) >= 18, misfit=self._refusal(options))

    def _preparations(self, with_inserts: bool) -> Iterator[str]:
        present = self.present()
        if self.names[0] not in present:
            yield f"CREATE PUBLICATION {quote(self.names[0])}{self._options()}"
        if with_inserts and self.inserts not in present:
            yield f"CREATE PUBLICATION {quote(self.inserts)}{self._options(_DORMANT)}"
        for name in self._lacking_generated():
            yield f"ALTER PUBLICATION {quote(name)} SET ({_GENERATED})"

    def _addition(self, home: str, table: TableName, columns: list[str], where: str | None) -> str:
        clauses = f" ({', '.join(map(quote, columns))})" if columns else ""
        clauses += f" WHERE ({where})" if where else ""
        return f"ALTER PUBLICATION {quote(home)} ADD TABLE ONLY {table.sql}{clauses}"

    def _removal(self, member: Any) -> str:
        return f"ALTER PUBLICATION {quote(member.home)} DROP TABLE ONLY {member.name}"

    @property
    def _has_column_lists(self) -> bool:
        return major(self.connection) >= 15

    def run(self, command: Command) -> None:
        if not command.filters:
            super().run(command)
            return
        with self.connection.transaction():
            super().run(command)
            new = dict(command.filters)
            texts = {row.oid: new.get(row.relid, row.declared) for row in self._members()}
            row_filters.record(
                self.connection, self.names[0], {k: v for k, v in texts.items() if v}
            )

    def is_dormant(self) -> bool:
        return self.owned and any(map(self._is_dormant, self._publications()))

    def wake(self) -> None:
        if self.is_dormant():
            self.connection.execute(f"ALTER PUBLICATION {quote(self.inserts)} SET ({_INSERTS})")

    def drop(self, name: str, identity: Identity) -> None:
        self.connection.execute(f"DROP PUBLICATION IF EXISTS {quote(name)}")

    def _is_dormant(self, publication: Any) -> bool:
        return not self._named and publication.pubname == self.inserts and not publication.pubinsert

    def _options(self, *options: str) -> str:
        options += (_GENERATED,) if major(self.connection) >= 18 else ()
        return f" WITH ({', '.join(options)})" if options else ""

    def _lacking_generated(self) -> list[str]:
        """As after pg_upgrade. Older servers have no such option, and say neither."""
        return [row.pubname for row in self._publications() if row.generated is False]

    def _publications(self) -> list[Any]:
        return self.connection.execute(_PUBLICATIONS, [self._all_names]).fetchall()

    def _members(self) -> list[Any]:
        query = _MEMBERS.format(_SINCE_15 if self._has_column_lists else _BEFORE_15)
        rows = self.connection.execute(query, [self._all_names]).fetchall()
        if not (self.owned and any(row.row_filter for row in rows)):
            return rows
        texts = row_filters.recorded(self.connection, self.names[0])
        return [row._replace(declared=texts.get(row.oid)) for row in rows]

    def _refusal(self, options: Table) -> str | None:
        """Why a table cannot have its `where`, as far as that needs no trial."""
        if options.where is None:
            return None
        if (version := major(self.connection)) < 15:
            return f"where needs PostgreSQL 15, and this is {version}. Remove it, or upgrade."
        if not self.owned:
            return (
                "It has a where, but the pipeline does not alter a DBA's publication. Remove the "
                "where, and have the DBA publish the table with that row filter."
            )
        return row_filters.not_one_expression(options.where)

    def _unpublished(self, table: TableName, options: Table, publications: list[Any]) -> Problem:
        if self.owned and (options.append_only or options.where):
            dormant = options.append_only and any(map(self._is_dormant, publications))
            why = "the snapshot step sees to that" if dormant else "the slot step's log says why"
            return Problem(f"It is not published yet, and {why}.")
        harmless = [
            e.pubname for e in publications if e.pubinsert and not (e.pubupdate or e.pubdelete)
        ]
        if options.append_only and not harmless:
            name = f"{self.names[0][:55]}_inserts"
            create = f"CREATE PUBLICATION {spell(name)} FOR TABLE "
            sql = (Statement(create, (f"ONLY {table.sql}",), self._options(_INSERTS)),)
            use = (
                f"use PgOutput(publications={[*self.names, name]}). If the pipeline has run "
                "before, first let it run once more, after the transactions that are open then "
                "have ended: the slot cannot decode changes that are older than a publication."
            )
            return Problem(
                f"It is in no publication. Have a DBA run: {script(sql)} Then {use}",
                f"They are in no publication. After the following, {use} Have a DBA run:",
                sql,
            )
        name = harmless[0] if options.append_only else self.names[0]
        add = Statement(f"ALTER PUBLICATION {self._sql(name)} ADD TABLE ", (f"ONLY {table.sql}",))
        why = " yet, and the slot step's log says why" if self.owned else ""
        return shared("It", f"not in the publication{why}. Its owner can run:", add)

    def _create(self, name: str, tables: Sequence[Definition]) -> str:
        def create(name: str, tables: Sequence[Definition], *options: str) -> str:
            members = f" FOR TABLE {self._list(tables)}" if tables else ""
            return f"CREATE PUBLICATION {self._sql(name)}{members}{self._options(*options)};"

        edited = [table for table in tables if not table.append_only]
        appended = [table for table in tables if table.append_only]
        if appended and not self._named:
            sql = f"{create(name, edited)} {create(self.inserts, appended, _INSERTS)}"
        elif appended and not (edited and name == self.names[0]):
            sql = create(name, appended, _INSERTS)
        else:
            sql = create(name, edited)
        return f"Have a DBA run: {sql}"

    def _list(self, tables: Sequence[Definition]) -> str:
        names = (TableName.parse(table.name) for table in tables)
        return ", ".join(f"ONLY {self._sql(schema)}.{spell(table)}" for schema, table in names)

    @cached_property
    def _sql(self) -> Callable[[str], str]:
        """How advice spells a name. The server knows which of them are reserved words."""
        return cache(partial(scalar, self.connection, "SELECT quote_ident(%s)"))
