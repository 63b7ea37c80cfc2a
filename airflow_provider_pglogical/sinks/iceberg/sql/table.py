"""One Iceberg table, through Spark SQL alone, so that Spark Connect can run it too."""

import contextlib
import uuid
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pyspark.errors import AnalysisException, UnsupportedOperationException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.edit import StoredRows
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.sinks.iceberg import marks
from airflow_provider_pglogical.sinks.iceberg.sql import frames
from airflow_provider_pglogical.sinks.iceberg.sql.spool import SharedSpool
from airflow_provider_pglogical.sinks.iceberg.sql.text import condition, literal, quoted
from airflow_provider_pglogical.sinks.interface import lost_race
from airflow_provider_pglogical.sinks.lake.watermarks import STATE, from_state

# The arguments with which `expire_snapshots` leaves only the current snapshot, schema and spec.
ALL_EARLIER = (
    "older_than => TIMESTAMP '9999-01-01', retain_last => 1, clean_expired_metadata => true"
)
# Those with which `rewrite_data_files` takes the files that hold deleted rows, and no others.
WORN = (
    "options => map('delete-file-threshold', '1', 'min-file-size-bytes', '0', "
    "'remove-dangling-deletes', 'true')"
)


@dataclass(frozen=True)
class State:
    """A table's current snapshot, and the watermark of its rows."""

    snapshot: int | None
    watermark: Watermark | None
    properties: dict[str, str]

    @property
    def may_delete_files(self) -> bool:
        return self.properties.get("gc.enabled", "true").lower() == "true"

    @property
    def is_copied(self) -> bool:
        """Whether the watermark in the properties is that of the current snapshot."""
        return marks.is_copied(self.properties, self.snapshot)


class IcebergTable:
    """A table of a Spark catalog. It need not exist."""

    def __init__(self, spark: SparkSession, catalog: str, target: str, store: Store) -> None:
        self.spark, self.catalog, self.target = spark, catalog, TableName.parse(target)
        self._store = store  # for spools
        self.name = quoted(catalog, *self.target)

    def read(self) -> DataFrame:
        return self.spark.table(self.name)

    def read_at(self, snapshot: int | None) -> DataFrame:
        if snapshot is None:
            return self.read().limit(0)
        return self.spark.sql(f"SELECT * FROM {self.name} VERSION AS OF {snapshot}")

    def stored_rows(self, rows: DataFrame, layout: Layout, spool: SharedSpool) -> StoredRows:
        """Some reading of the table, for the kernel."""
        # The tables of files cannot be read beside some earlier partitionings.
        summaries = self.spark.table(f"{self.name}.snapshots").orderBy(F.desc("committed_at"))
        totals: dict[str, str] = next((row.summary for row in summaries.head(1)), {})
        count, size = (int(totals.get(key, 0)) for key in ("total-records", "total-files-size"))
        others = [name for name in rows.columns if name not in records.column_types(layout)]
        scan = partial(frames.scan, rows, layout, spool)
        return StoredRows(scan, count, size, other_columns=others)

    def location(self) -> str:
        rows = self.spark.sql(f"DESCRIBE TABLE EXTENDED {self.name}").collect()
        return str([row.data_type for row in rows if row.col_name == "Location"][-1])

    def alter(self, clause: str) -> None:
        self.spark.sql(f"ALTER TABLE {self.name} {clause}")

    def call(self, procedure: str, *arguments: str) -> list[Any]:
        return self.spark.sql(self.call_statement(procedure, *arguments)).collect()

    def call_statement(self, procedure: str, *arguments: str) -> str:
        listed = ", ".join([f"table => {literal(self.name)}", *arguments])
        return f"CALL {quoted(self.catalog)}.system.{procedure}({listed})"

    def set_properties(self, properties: dict[str, str]) -> None:
        pairs = ", ".join(f"{literal(key)} = {literal(text)}" for key, text in properties.items())
        self.alter(f"SET TBLPROPERTIES ({pairs})")

    def state(self) -> State | None:
        """None if there is no such table."""
        try:
            rows = self.spark.sql(f"SHOW TBLPROPERTIES {self.name}").collect()
        except AnalysisException as error:
            if condition(error) == "TABLE_OR_VIEW_NOT_FOUND":
                return None
            raise
        except UnsupportedOperationException as error:
            # Spark looks for a view next, which an older JDBC catalog refuses to do.
            if "view support" in str(error):
                return None
            raise
        properties = {row.key: row.value for row in rows}
        current = properties["current-snapshot-id"]
        copy = marks.copied(properties, self.name)
        state = State(int(current) if current.isdigit() else None, copy, properties)
        return state if state.is_copied else replace(state, watermark=self._from_history(state))

    def _from_history(self, state: State) -> Watermark | None:
        rows = self.spark.table(f"{self.name}.snapshots").select(
            "snapshot_id",
            "parent_id",
            "operation",
            F.unix_millis("committed_at"),
            F.try_element_at("summary", F.lit(STATE)),
        )
        snapshots = {str(row[0]): marks.Ancestor(*row[1:]) for row in rows.collect()}
        with contextlib.closing(SharedSpool(self._store)) as spool:
            return marks.from_history(
                self.name,
                state.snapshot,
                state.properties,
                snapshots,
                self._branches(),
                lambda mark: self.stored_rows(self.read_at(state.snapshot), mark.layout, spool),
            )

    def branch(self, state: State, watermark: Watermark) -> str:
        name = f"pglogical_{watermark.commit}_{uuid.uuid4().hex[:12]}"
        start = f" AS OF VERSION {state.snapshot}" if state.snapshot else ""
        self.alter(f"CREATE BRANCH {name}{start}")
        return name

    def require_unchanged(self, state: State | None) -> None:
        now = self.state()
        if (now and now.snapshot) != (state and state.snapshot):
            raise lost_race(self.name)

    def publish(self, branch: str, state: State) -> int:
        """The fence: main only moves to a descendant of itself, in one atomic swap."""
        # A write to a branch that a winner has dropped makes it again, from the winner's snapshot.
        self.require_unchanged(state)
        (moved,) = self.call("fast_forward", "branch => 'main'", f"to => '{branch}'")
        return int(moved.updated_ref)

    def copy_watermark(
        self, watermark: Watermark, snapshot: int | None, more: dict[str, str]
    ) -> None:
        """Copy the watermark, after which no branch has to keep its snapshot."""
        self.set_properties(more | marks.copy(watermark, snapshot))
        self.drop_branches(watermark)

    def drop_branches(self, copied: Watermark) -> None:
        """Those that are done, or can no longer win."""
        for name, commit in self._branches().items():
            if commit <= copied.commit:
                self.drop_branch(name)

    def completed_state(self) -> State | None:
        """Finish what a job that died after its commit left undone."""
        state = self.state()
        if state and state.watermark and not state.is_copied:
            self.copy_watermark(state.watermark, state.snapshot, {})
        return state

    def drop_branch(self, name: str) -> None:
        self.alter(f"DROP BRANCH IF EXISTS {name}")

    def expire_snapshots(self, named: int | None) -> None:
        """By the table's properties. Only a tag makes Java keep a snapshot beyond those."""
        tagged = marks.kept_snapshots(self.other_refs())
        earlier = self.spark.table(f"{self.name}.snapshots").where(f"snapshot_id = {named or 0}")
        state = self.state()
        wanted = {named} if state and named != state.snapshot and not earlier.isEmpty() else set()
        for each in wanted - tagged:
            self.alter(f"CREATE TAG IF NOT EXISTS {marks.KEPT}{each} AS OF VERSION {each}")
        for each in tagged - wanted:
            self.alter(f"DROP TAG IF EXISTS {marks.KEPT}{each}")
        self.call("expire_snapshots")

    def drop_other_refs(self) -> list[str]:
        """Drop every tag and branch but `main`, and return their names."""
        for name, kind in (refs := self.other_refs()).items():
            self.alter(f"DROP {kind} IF EXISTS {quoted(name)}")
        return list(refs)

    def other_refs(self) -> dict[str, str]:
        """Whether each but `main` is a TAG or a BRANCH."""
        refs = self.spark.table(f"{self.name}.refs").where("name <> 'main'").collect()
        return {ref.name: ref.type for ref in refs}

    def snapshot_times(self) -> list[datetime]:
        times = self.spark.table(f"{self.name}.snapshots").select(F.unix_millis("committed_at"))
        return [datetime.fromtimestamp(millis / 1000, UTC) for (millis,) in times.collect()]

    def watermarks(self) -> list[Watermark]:
        """The watermarks of all its snapshots."""
        snapshots = self.spark.table(f"{self.name}.snapshots")
        states = snapshots.select(F.try_element_at("summary", F.lit(STATE))).collect()
        return [from_state(state, self.name) for (state,) in states if state]

    def manifest_list(self, snapshot: int | None) -> str:
        snapshots = self.spark.table(f"{self.name}.snapshots")
        (row,) = snapshots.where(f"snapshot_id = {snapshot}").collect()
        return str(row.manifest_list)

    def _branches(self) -> dict[str, int]:
        refs = self.spark.table(f"{self.name}.refs").collect()
        return marks.branch_commits(row.name for row in refs)
