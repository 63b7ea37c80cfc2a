"""Write a table's files again, since they keep its deleted rows until something overwrites them."""

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.postgres.connection import Connection, scalar
from airflow_provider_pglogical.waiting import wait_until

PATIENCE_SECONDS = 60

# The table's last commit wrote its watermark. VACUUM keeps the rows that an older snapshot can see.
_HELD_BACK = """
    SELECT count(*) FROM _cdc.watermarks w, (
        SELECT backend_xmin FROM pg_stat_activity
        WHERE coalesce(datname, current_database()) = current_database()
        UNION ALL SELECT xmin FROM pg_replication_slots) AS held (oldest)
    WHERE w.relation = %s::regclass AND age(oldest) >= age(w.xmin)
"""
_FILES = """
    SELECT ARRAY(SELECT pg_relation_filenode(oid) FROM pg_class WHERE relkind = 'r' AND oid IN (
        SELECT relid FROM pg_partition_tree(%s::regclass) UNION SELECT %s::regclass))
"""


def full(connection: Connection, table: TableName) -> None:
    if not wait_until(lambda: not scalar(connection, _HELD_BACK, table.sql), PATIENCE_SECONDS):
        raise TransientError(
            f"A transaction on the target, or on its standby, is older than the erasure of rows "
            f"from {table}, so its files would keep them. End that transaction, and retry."
        )
    before = scalar(connection, _FILES, table.sql, table.sql)
    connection.execute(f"VACUUM (FULL, ANALYZE) {table.sql}")
    if set(before) & set(scalar(connection, _FILES, table.sql, table.sql)):  # it only warns
        raise PglogicalError(
            f"The files of {table} still have rows that were erased, since its role may not run "
            f"VACUUM FULL on it. Run: ALTER TABLE {table.sql} OWNER TO {connection.info.user};"
        )
