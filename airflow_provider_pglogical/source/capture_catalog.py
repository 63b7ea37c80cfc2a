"""The catalog as a capture goes by it: read once the end is fixed, and so later than any window."""

from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.log import protections
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Manifest, Source
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.source import continuity, slot, table_reader
from airflow_provider_pglogical.source.catalog_watch import CatalogWatch
from airflow_provider_pglogical.source.entry_builder import CatalogReading
from airflow_provider_pglogical.source.manifest_builder import ManifestBuilder
from airflow_provider_pglogical.source.protection.windows import WindowMasking

_READS = 3


class Following(NamedTuple):
    """What a continuous capture keeps from one turn at the slot to the next."""

    watch: CatalogWatch
    publish: Callable[[], bool]  # brings the publication up to date, and says if it was not


class CaptureCatalog:
    """The source's tables as of the last `read`, and the LSN up to which that reading serves."""

    end: LSN
    tables: table_reader.Tables

    def __init__(
        self,
        pipeline: Pipeline,
        connection: Connection,
        source: Source,
        log: Log,
        hash_key: str | None,
        following: Following | None,
    ) -> None:
        self._pipeline, self._connection, self._source = pipeline, connection, source
        self._log, self._hash_key, self._following = log, hash_key, following

    def read(self, head: Manifest, now: datetime, *, afresh: bool = False) -> bool:
        """Fix the end, and then read the catalog. False if a probe shows it to be as it was."""
        self.end, known, settled = slot.readable_lsn(self._connection), None, True
        if self._following and not afresh:
            known = self._following.watch.unchanged(self._pipeline, self._hash_key, head)
        if known:
            self.tables = known
        else:
            settled = self._read_until_settled(head)
            protections.record(self._log, self.tables.protections, head.number + 1)
            vars(self).pop("_pruned_to", None)
        vars(self).pop("_table_logs", None)
        read_at = slot.inserted_lsn(self._connection)
        removed_by = self.end if settled else read_at
        self._reading = CatalogReading(read_at, removed_by, now, self._knows_leaves)
        return known is None

    def builder(self, head: Manifest, masking: WindowMasking) -> ManifestBuilder:
        """The next manifest's builder. A dropped table stays until its changes are pruned."""
        definitions = self.tables.definitions | self.tables.still_followed
        ignored = self.tables.taken_out.keys() - definitions.keys()
        pruned_to = self._pruned_to if head.departed else head.end
        kept = (name for name, e in head.departed.items() if e.last_break.latest > pruned_to)
        departed = {*head.tables, *head.taken_out, *kept}.intersection(self.dropped(head)) | ignored
        return ManifestBuilder(head, definitions, self._reading, masking, sorted(departed), ignored)

    def dropped(self, head: Manifest) -> tuple[str, ...]:
        """The tables that the log has had and the pipeline still selects, but the source lacks."""

        def is_selected(name: str) -> bool:
            entry = head.entry(name)
            ancestors = entry.definition.ancestors if entry else ()
            return self._pipeline.selection.options(TableName.parse(name), ancestors) is not None

        known = {*head.tables, *head.dropped, *head.taken_out}
        return tuple(sorted(filter(is_selected, known - self.tables.definitions.keys())))

    def _read_until_settled(self, head: Manifest) -> bool:
        """If partitions have changed, fix the end again, so that this capture passes that DDL.

        Return false if they were still changing at the last reading.
        """
        seen = _partitions(head.definitions)
        replayed = bool(seen) and continuity.may_have_replayed(self._connection, self._source, head)
        for reads in range(_READS):
            self.end = slot.readable_lsn(self._connection) if reads else self.end
            self.tables = self._read_tables(replayed)
            partitions = _partitions(self.tables.definitions)
            if all(seen.get(name, each) == each for name, each in partitions.items()):
                return True
            seen = partitions
        return False

    def _read_tables(self, replayed: bool) -> table_reader.Tables:
        pipeline, key, following = self._pipeline, self._hash_key, self._following
        if not following:
            return table_reader.published(
                self._connection, pipeline, self._log, key, replayed=replayed
            )
        tables = following.watch.read(pipeline, key, replayed=replayed)
        # No slot step will come soon, to publish a new table or to take out one that is unfit.
        if any(e.problem or e.misfit for e in tables.definitions.values()) and following.publish():
            return following.watch.read(pipeline, key, replayed=replayed)
        return tables

    @cached_property
    def _pruned_to(self) -> Position:
        return self._log.segment(self._log.floor()).end

    @cached_property
    def _table_logs(self) -> dict[str, TableLog]:
        return table_logs(self._log)

    def _knows_leaves(self, name: str) -> bool:
        table_log = self._table_logs.get(name)
        base = None if table_log is None or table_log.needs_snapshot else table_log.newest_base
        return base is None or base.leaves is not None


def _partitions(definitions: Mapping[str, Definition]) -> dict[str, list[tuple[int, str, int]]]:
    return {
        name: [(leaf.oid, leaf.attachment, leaf.filenode) for leaf in table.leaves]
        for name, table in definitions.items()
        if table.partitioned
    }
