"""Edit a table on a branch, and publish the branch if nobody else has committed meanwhile."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial

from pyspark.sql import SparkSession

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks.iceberg import IcebergSink
from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.edit import StoredRows, Within
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.sinks.iceberg import erasure, marks
from airflow_provider_pglogical.sinks.iceberg.sql import (
    bounds,
    editing,
    files,
    partitions,
    schema,
    session,
)
from airflow_provider_pglogical.sinks.iceberg.sql.draft import Spooled, SqlDraft
from airflow_provider_pglogical.sinks.iceberg.sql.spool import SharedSpool
from airflow_provider_pglogical.sinks.iceberg.sql.table import (
    ALL_EARLIER,
    WORN,
    IcebergTable,
    State,
)
from airflow_provider_pglogical.sinks.iceberg.sql.text import quoted
from airflow_provider_pglogical.sinks.interface import (
    Commit,
    EarlierVersions,
    SinkWriter,
    Version,
    foreign_rows,
    lost_race,
    never_written,
)
from airflow_provider_pglogical.sinks.lake import disk, folders
from airflow_provider_pglogical.sinks.lake.locking import locked
from airflow_provider_pglogical.sinks.lake.watermarks import as_properties, clear_names


class SqlWriter(SinkWriter):
    """Writes Iceberg tables through Spark SQL, with a dozen statements for each batch."""

    def __init__(
        self,
        spark: SparkSession,
        sink: IcebergSink,
        secrets: dict[str, str],
        store: Store,
        reason: str,
    ) -> None:
        """`store` is the log's, and `reason` why the Arrow writer will not do."""
        self._spark, self._sink, self._store = spark, sink, store
        self._own_settings = session.add_catalog(spark, sink, secrets, reason)

    def watermark(self, target: str) -> Watermark | None:
        with self._changing(table := self._table(target)):
            state = table.completed_state()
        return state.watermark if state else None

    def begin(self, commit: Commit) -> SqlDraft:
        spool = SharedSpool(self._store)
        return SqlDraft(spool, commit.layout, partial(self._stored_rows, commit, spool))

    def _stored_rows(self, commit: Commit, spool: SharedSpool) -> StoredRows:
        """By the present schema, since a snapshot's own lacks what users have altered since."""
        table = self._table(commit.layout.target)
        if not commit.previous or not table.state():
            raise lost_race(table.name)
        old = commit.previous.layout
        return table.stored_rows(schema.in_old_names(table.read(), old, commit.layout), old, spool)

    def publish(self, commit: Commit, finished: Spooled) -> None:
        table = self._table(commit.layout.target)
        with contextlib.closing(finished.spool), self._changing(table) as flush:
            state = table.state()
            commit = commit.onto(state.watermark if state else None)
            snapshot = partitions.despite_old_specs(
                table, lambda: self._commit(table, state, commit, finished, flush)
            )
            flush()
            table.copy_watermark(commit.watermark, snapshot, {**commit.options.properties})
            schema.set_comments(table, commit)
            if state and commit.replace:
                partitions.despite_old_specs(
                    table, lambda: schema.drop_others(table, commit.layout)
                )

    def close(self) -> None:
        """A later job in this session would take our settings for the user's."""
        for key in self._own_settings:
            self._spark.conf.unset(key)

    def _commit(
        self,
        table: IcebergTable,
        state: State | None,
        commit: Commit,
        edits: Spooled,
        flush: Callable[[], None],
    ) -> int | None:
        if state and not commit.previous and not table.read().isEmpty():
            raise foreign_rows(table.name)
        if state is None and (warehouse := self._sink.properties.get("warehouse")):
            folders.require_own("/".join([warehouse, *table.target]), folders.ICEBERG)
        branch = None
        try:
            if state:
                bounds.forget_other_columns(table, state, commit.layout)
            # No catalog fences the replacing of a table. The file-system catalog has our lock.
            if state is None or (self._sink.file_system and _needs_new_schema(table, commit)):
                self._create(table, commit, edits, replace=state is not None)
                made = table.state()
                return made.snapshot if made and made.watermark == commit.watermark else None
            old = commit.previous.layout if commit.previous else None
            if commit.replace:
                schema.make_room(table, old, commit.layout)
                partitions.evolve(table, old, commit.layout)
            elif old:
                schema.evolve(table, old, commit.layout)
            bounds.turn_off(table, state, commit.layout)
            branch = table.branch(state, commit.watermark)
            editing.apply(table, branch, commit, edits)
            flush()
            return table.publish(branch, state)
        except Exception:
            # If the outcome is unknown, the branch stays: it may be all that records the commit.
            now = table.state()
            if branch and now and now.watermark != commit.watermark:
                table.drop_branch(branch)
            table.require_unchanged(state)
            raise

    def _create(
        self, table: IcebergTable, commit: Commit, edits: Spooled, *, replace: bool
    ) -> None:
        """Schema, rows and watermark in one commit."""
        with contextlib.suppress(Exception):  # if it is needed, creating the table says why not
            if not replace and not self._sink.file_system:
                namespace = quoted(table.catalog, table.target.schema)
                self._spark.sql(f"CREATE NAMESPACE IF NOT EXISTS {namespace}")
        rows = editing.first_rows(table, commit.layout, edits)
        writer = editing.writer_of(rows, table.name, commit.watermark).using("iceberg")
        properties = ({} if replace else marks.DEFAULTS) | bounds.properties(commit.layout)
        properties |= {**commit.options.properties} | as_properties(commit.watermark)
        for key, value in properties.items():
            writer = writer.tableProperty(key, value)
        if commit.layout.partition_by:
            writer = writer.partitionedBy(*partitions.transforms(commit.layout))
        writer.replace() if replace else writer.create()

    @contextlib.contextmanager
    def reading(self, target: str) -> Iterator[tuple[Watermark, StoredRows]]:
        table = self._table(target)
        if not (state := table.state()) or not (mark := state.watermark):
            raise never_written(target)
        with contextlib.closing(SharedSpool(self._store)) as spool:
            yield mark, table.stored_rows(table.read_at(state.snapshot), mark.layout, spool)

    def clean_up_commit(self, watermark: Watermark) -> None:
        with self._changing(table := self._table(watermark.layout.target)):
            table.drop_branches(watermark)

    def version(self, target: str) -> Version | None:
        state = self._table(target).state()
        if not (state and state.snapshot and state.watermark):
            return None
        return Version(state.snapshot, state.watermark)

    def compact(self, target: str, named: int | None = None) -> None:
        table = self._table(target)
        with self._changing(table) as flush:
            if not (state := table.completed_state()) or not state.watermark:
                return
            folders.require_own(location := table.location(), folders.ICEBERG)
            bounds.turn_off(table, state, state.watermark.layout)
            options = "options => map('remove-dangling-deletes', 'true')"
            partitions.despite_old_specs(table, lambda: table.call("rewrite_data_files", options))
            table.completed_state()  # while the ancestors are there to show it
            flush()
            if state.may_delete_files:
                table.expire_snapshots(named)
                in_cloud = location.startswith(("s3", "gs:", "abfs")) and bool(
                    self._sink.clouds or self._sink.catalog_type == "rest"
                )
                files.delete_old_orphans(table, location, in_cloud=in_cloud)

    def mend(self, target: str, within: Within) -> None:
        """SQL cannot tell which files are at fault, so all are written again if any may be."""
        table = self._table(target)
        with self._changing(table):
            if not (state := table.completed_state()) or not state.watermark:
                return
            if files.may_be_faulty(table, state.watermark.layout):
                bounds.turn_off(table, state, state.watermark.layout)
                table.call("rewrite_data_files", "options => map('rewrite-all', 'true')")
                table.completed_state()

    def former_columns(self, target: str) -> set[str]:
        return clear_names(self._table(target).watermarks())

    def earlier_versions(self, target: str) -> EarlierVersions:
        if not (state := (table := self._table(target)).state()):
            return EarlierVersions(())
        refs = erasure.of_users(table.other_refs())
        return EarlierVersions(table.snapshot_times(), refs, not state.may_delete_files)

    def erase(self, watermark: Watermark) -> None:
        table = self._table(target := watermark.layout.target)
        if not (state := table.state()) or state.watermark != watermark:
            raise lost_race(target)
        if not state.may_delete_files:
            erasure.warn_of_kept_snapshots(target)
            return
        # An older orphan cannot belong to a commit that may still succeed.
        times = disk.files_below(location := table.location())
        last = f"metadata/{table.manifest_list(state.snapshot).rpartition('/')[2]}"
        earlier = [path for path, at in times.items() if at < times.get(last, 0)]
        with self._changing(table):  # first, since an earlier partitioning may be in the way
            erasure.warn_of_dropped_refs(target, table.drop_other_refs())
            table.call("expire_snapshots", ALL_EARLIER)
            # SQL cannot tell which files hold which deleted rows.
            partitions.despite_old_specs(table, lambda: table.call("rewrite_data_files", WORN))
            files.forget_removed(table, state)
            table.completed_state()
        # A manifest of removed files alone stays until the next snapshot, with their bounds.
        nothing = Spooled(SharedSpool(self._store))
        self.publish(Commit(watermark, watermark, Table(watermark.table)), nothing)
        with self._changing(table):
            table.call("expire_snapshots", ALL_EARLIER)
            files.delete_unlisted(table, location, earlier)
            disk.delete_empty_partitions(location)

    def _table(self, target: str) -> IcebergTable:
        return IcebergTable(self._spark, self._sink.catalog_name, target, self._store)

    @contextlib.contextmanager
    def _changing(self, table: IcebergTable) -> Iterator[Callable[[], None]]:
        """Hold the table's lock, if it has one, and flush what is written to a local disk.

        It gives a function that flushes what has been written so far.
        """
        warehouse = local_path(self._sink.location or "")
        lock = warehouse if self._sink.file_system else None

        def location() -> str:
            if lock:
                return "/".join([lock.rstrip("/"), *table.target])
            return table.location() if warehouse and table.state() else ""

        with locked(lock, str(table.target)):
            start = time.time()
            try:
                yield lambda: disk.flush_since(location(), start)
            except Exception as error:
                if not disk.is_full(error):
                    raise
                if lock:
                    files.delete_unlisted(table, location(), disk.written_since(location(), start))
                raise disk.write_error(location() or str(table.target), error) from None
            disk.flush_since(location(), start)


def _needs_new_schema(table: IcebergTable, commit: Commit) -> bool:
    """Branches share one schema, so a new one cannot be swapped in through a branch."""
    if not commit.replace:
        return False
    return (
        not commit.previous
        or commit.previous.layout.partition_by != commit.layout.partition_by
        or [*schema.column_types(table).items()] != [*records.column_types(commit.layout).items()]
    )
