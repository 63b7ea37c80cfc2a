"""A PostgreSQL sink, as the user declares it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.config.validation import require

_MAX_NAME_BYTES = 63


@dataclass(frozen=True, kw_only=True)
class PostgresSink(Sink):
    """Tables in another PostgreSQL database, with the source's types. Missing ones are created.

    :param conn_id: The target's Airflow connection, of type ``postgres``. Its role must be able to
        create the schema ``_cdc``, and Spark's executors must reach its host.
    :param name: Tells it from the pipeline's other sinks, in task ids, assets and metrics.
    :param mode: ``"mirror"`` keeps each table equal to the source. ``"changelog"`` keeps a table
        ``<name>_changes`` with one row per change, and ``"history"`` a table ``<name>_history``
        with each version of each row.
    :param metadata: Give a mirror's rows their last change, and when that was written.
    :param deletes: With ``"soft"``, a mirror has metadata, and keeps deleted rows, marked as such.
    :param tables: Those of the pipeline's tables that it takes: names, patterns, or ``Table(...)``
        with options of its own. By default, all.
    :param namespace: The one schema that its tables go in. By default, each keeps its own.
    """

    conn_id: str
    name: str = "postgres"
    kind: str = field(default="postgres", init=False, repr=False)

    typed = False
    needs_compaction = False

    def table_name(self, wanted: TableName) -> TableName:
        require(
            max(len(part.encode()) for part in wanted) <= _MAX_NAME_BYTES,
            f"PostgreSQL would cut the name {wanted} short. Shorten it with Table(rename_to=...).",
        )
        return wanted

    @property
    def address(self) -> object:
        return self.conn_id

    @property
    def database_conn_ids(self) -> Sequence[str]:
        return (self.conn_id,)
