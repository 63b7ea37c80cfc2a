"""Changes to a table's metadata that PyIceberg lacks.

They work wherever PyIceberg writes the metadata. A REST catalog writes its own, and is sent none.
"""

import abc
from collections.abc import Iterable
from typing import Any

from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import update as u
from pyiceberg.table.metadata import TableMetadata

from airflow_provider_pglogical.sinks.lake import history


class OwnUpdate(abc.ABC):
    """Stands among a commit's updates like one of PyIceberg's."""

    @abc.abstractmethod
    def changed_fields(self, metadata: TableMetadata) -> dict[str, Any]: ...


class RenameClashingPartitionFields(OwnUpdate):
    """Java cannot load a table if a field of any spec has the name of a column not its source."""

    def __init__(self, schema: Schema) -> None:
        self._columns = {field.name: field.field_id for field in schema.fields}

    def changed_fields(self, metadata: TableMetadata) -> dict[str, Any]:
        columns, specs = self._columns, metadata.partition_specs
        taken = {*columns, *(field.name for spec in specs for field in spec.fields)}

        def renamed(field: PartitionField) -> PartitionField:
            if columns.get(field.name, field.source_id) == field.source_id:
                return field
            name = f"{field.name}_{field.field_id}"
            while name in taken:
                name += "_"
            return field.model_copy(update={"name": name})

        new = [PartitionSpec(*map(renamed, spec.fields), spec_id=spec.spec_id) for spec in specs]
        return {} if new == specs else {"partition_specs": new}


class TrimSnapshotLog(OwnUpdate):
    """Forget the times up to the last of these snapshots, before they are removed.

    With a hole in the log, time travel into it would give the state before it.
    """

    def __init__(self, snapshot_ids: list[int]) -> None:
        self._removed = set(snapshot_ids)

    def changed_fields(self, metadata: TableMetadata) -> dict[str, Any]:
        log = metadata.snapshot_log
        holes = (
            number for number, entry in enumerate(log, 1) if entry.snapshot_id in self._removed
        )
        return {"snapshot_log": log[max(holes, default=0) :]}


def applied(metadata: TableMetadata, changes: Iterable[Any], file: str | None) -> TableMetadata:
    """The metadata that follows the one in `file`. PyIceberg's own function copies all of it."""
    new, context = metadata, u._TableMetadataUpdateContext()
    for change in changes:
        new = u._apply_table_update(change, new, context)
    if file:
        new = u._update_table_metadata_log(new, file, metadata.last_updated_ms)
    if new.last_updated_ms == metadata.last_updated_ms:
        new = new.model_copy(update={"last_updated_ms": max(history.now(), new.last_updated_ms)})
    return new


@u._apply_table_update.register
def _(update: OwnUpdate, metadata: TableMetadata, _: Any) -> TableMetadata:  # type: ignore[misc]
    return metadata.model_copy(update=update.changed_fields(metadata))
