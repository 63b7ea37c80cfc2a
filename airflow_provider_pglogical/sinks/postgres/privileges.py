"""What a PostgreSQL sink's role must be allowed to do."""

from collections.abc import Iterator

from airflow_provider_pglogical.postgres.connection import Connection, scalar
from airflow_provider_pglogical.protocol.identifiers import spell

# NULL where there is no such schema yet.
_MAY_USE = """
    SELECT has_schema_privilege(oid, 'CREATE') AND has_schema_privilege(oid, 'USAGE')
    FROM pg_namespace WHERE nspname = '_cdc'
"""
_MAY_CREATE = "SELECT has_database_privilege(current_database(), 'CREATE')"


def role_problems(connection: Connection, sink: str) -> Iterator[str]:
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
