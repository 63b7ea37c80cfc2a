"""A Delta Lake sink, as the user declares it."""

from dataclasses import dataclass, field

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks.lake import LakeSink, escaped
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.config.validation import (
    checked_uri,
    require,
)


@dataclass(frozen=True, kw_only=True)
class DeltaSink(LakeSink):
    """Delta Lake tables, one for each source table.

    :param warehouse: The path or URI below which each table has a folder ``<schema>/<table>``.
    :param storage_conn_id: An Airflow connection with the credentials for ``warehouse``. By
        default, the pipeline's, unless the log is on another cloud.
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

    warehouse: str
    storage_conn_id: str | None = None
    name: str = "delta"
    kind: str = field(default="delta", init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "warehouse", checked_uri("warehouse", self.warehouse))
        super().__post_init__()

    def column_names(self, names: list[str]) -> list[str]:
        """Delta refuses some characters in names, and names that differ only in case."""
        taken: dict[str, str] = {}
        for usual in super().column_names(names):
            name = escaped(r"[ ,;{}()\n\t=]", usual)
            while name.lower() in taken:
                name += "_"
            taken[name.lower()] = name
        return list(taken.values())

    def require_options(self, options: Table) -> None:
        unpartitioned = self.mode == "changelog"
        require(
            unpartitioned or not any(transform for transform, _, _ in options.partitioning()),
            f"{options.name} is partitioned by {options.partition_by}, but a DeltaSink takes "
            "plain columns only. Change its partition_by, or give this sink its own: "
            "DeltaSink(tables=[Table(...), ...]).",
        )

    @property
    def location(self) -> str:
        return self.warehouse

    @property
    def address(self) -> object:
        return self.warehouse

    @property
    def warehouse_conn_id(self) -> str | None:
        return self.storage_conn_id

    def shares_folders_with(self, other: Sink) -> bool:
        # A Delta table is its folder, so two such sinks write the very same tables.
        return super().shares_folders_with(other) and type(other) is not type(self)
