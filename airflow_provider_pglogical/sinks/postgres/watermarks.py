"""Read watermarks from the target's table `_cdc.watermarks`. This needs no Spark."""

from collections.abc import Collection
from dataclasses import dataclass

from airflow_provider_pglogical.log import envelope
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.names import TableName
from airflow_provider_pglogical.postgres.connection import Connection, scalar

_READ = """
    SELECT state::text, created FROM _cdc.watermarks
    WHERE target = %(target)s AND relation = to_regclass(%(sql)s)
"""


@dataclass(frozen=True)
class Stored:
    """A table's watermark, and whether the pipeline created the table."""

    watermark: Watermark | None = None
    created: bool = False


def read(connection: Connection, target: str) -> Stored:
    row = connection.execute(
        _READ, {"target": target, "sql": TableName.parse(target).sql}
    ).fetchone()
    return Stored(envelope.unseal_watermark(row.state, target), row.created) if row else Stored()


def read_all(connection: Connection, targets: Collection[str]) -> dict[str, Watermark | None]:
    if not scalar(connection, "SELECT to_regclass('_cdc.watermarks')"):
        return dict.fromkeys(targets)
    return {target: read(connection, target).watermark for target in targets}
