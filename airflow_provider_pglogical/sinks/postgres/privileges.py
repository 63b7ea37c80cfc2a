"""What a PostgreSQL sink's role must be allowed to do."""

from collections.abc import Collection, Iterator

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.postgres.connection import Connection, scalar
from airflow_provider_pglogical.protocol.identifiers import spell

# NULL where there is no such schema yet.
_MAY_USE = """
    SELECT has_schema_privilege(oid, 'CREATE') AND has_schema_privilege(oid, 'USAGE')
    FROM pg_namespace WHERE nspname = '_cdc'
"""
_MAY_CREATE = "SELECT has_database_privilege(current_database(), 'CREATE')"
_LACKING_GRANTS = """
    SELECT DISTINCT privilege, object
    FROM unnest(%s::text[], %s::text[]) AS wanted (schema, name)
    LEFT JOIN pg_namespace n ON nspname = schema
    LEFT JOIN pg_class c ON relnamespace = n.oid AND relname = name,
    LATERAL (VALUES
        ('CREATE', format('DATABASE %%I', current_database()),
         n.oid IS NOT NULL OR has_database_privilege(current_database(), 'CREATE')),
        ('USAGE', format('SCHEMA %%I', schema), has_schema_privilege(n.oid, 'USAGE')),
        ('CREATE', format('SCHEMA %%I', schema),
         c.oid IS NOT NULL OR has_schema_privilege(n.oid, 'CREATE')),
        ('ALL', format('TABLE %%I.%%I', schema, name),
         has_table_privilege(c.oid, 'SELECT') AND has_table_privilege(c.oid, 'INSERT')
         AND has_table_privilege(c.oid, 'DELETE'))
    ) AS needed (privilege, object, is_held)
    WHERE NOT is_held ORDER BY 2, 1
"""


def role_problems(connection: Connection, sink: str, tables: Collection[str]) -> Iterator[str]:
    role, database = spell(connection.info.user), spell(connection.info.dbname)
    may_use = scalar(connection, _MAY_USE)
    if may_use is None and not scalar(connection, _MAY_CREATE):
        yield (
            f"Sink {sink} needs a schema _cdc, which role {role} may not create. "
            f"Have a DBA run: GRANT CREATE ON DATABASE {database} TO {role};"
        )
    elif may_use is False:
        yield (
            f"Sink {sink} needs the schema _cdc, which role {role} may not write. Have a DBA "
            f"run: GRANT ALL ON SCHEMA _cdc TO {role}; "
            f"GRANT ALL ON ALL TABLES IN SCHEMA _cdc TO {role};"
        )
    names = list(map(TableName.parse, tables))
    wanted = [each.schema for each in names], [each.table for each in names]
    if lacking := connection.execute(_LACKING_GRANTS, wanted).fetchall():
        grants = " ".join(f"GRANT {what} ON {where} TO {role};" for what, where in lacking)
        yield (
            f"Sink {sink} has tables that role {role} may not create or write. "
            f"Have a DBA run: {grants}"
        )
