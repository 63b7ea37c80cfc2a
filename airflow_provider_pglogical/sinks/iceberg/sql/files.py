"""A table's files: those that it does not list, and those that earlier releases wrote."""

import logging
from collections.abc import Iterable

from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.sinks.iceberg.sql import frames
from airflow_provider_pglogical.sinks.iceberg.sql.table import IcebergTable, State
from airflow_provider_pglogical.sinks.lake import disk, leftovers

logger = logging.getLogger(__name__)

_MANIFEST_BYTES = "commit.manifest.target-size-bytes"
_LISTINGS = {"all_files": "file_path", "all_manifests": "path", "snapshots": "manifest_list"}


def may_be_faulty(table: IcebergTable, layout: Layout) -> bool:
    """Whether a file is from the Arrow writer of format 2, or has NaN or a column that is gone."""
    # A file has a size for each Parquet column: two for a map, and one for any other.
    kinds = records.column_types(layout).values()
    columns = sum(1 + kind.startswith("map") for kind in kinds)
    condition = (
        f"file_path RLIKE '/[0-9a-f-]{{36}}[.]parquet$' OR size(column_sizes) > {columns} "
        "OR array_max(map_values(nan_value_counts)) > 0"
    )
    return not table.spark.table(f"{table.name}.data_files").where(condition).isEmpty()


def forget_removed(table: IcebergTable, state: State) -> None:
    """Write the manifests again, if one has the bounds of a removed file beside live ones."""
    if _mixed_manifests(table):
        table.call("rewrite_manifests")
    if sizes := _mixed_manifests(table):  # Java leaves an only manifest, unless it is too large
        table.set_properties({_MANIFEST_BYTES: str(min(sizes) - 1)})
        try:
            table.call("rewrite_manifests")
        finally:
            if usual := state.properties.get(_MANIFEST_BYTES):
                table.set_properties({_MANIFEST_BYTES: usual})
            else:
                table.alter(f"UNSET TBLPROPERTIES ('{_MANIFEST_BYTES}')")


def _mixed_manifests(table: IcebergTable) -> list[int]:
    """The sizes of those that list both removed and live files."""
    counts = (f"{kind}_files_count" for kind in ("data", "delete"))
    mixed = " OR ".join(f"deleted_{n} > 0 AND added_{n} + existing_{n} > 0" for n in counts)
    manifests = table.spark.table(f"{table.name}.manifests").where(mixed)
    return [row[0] for row in manifests.select("length").collect()]


def delete_old_orphans(table: IcebergTable, location: str, *, in_cloud: bool) -> None:
    """Iceberg's procedure finds them, but by itself it would delete anybody's files."""
    # By default Hadoop lists the files, and it may have no connector for a cloud.
    listing = ["prefix_listing => true"] if in_cloud else []
    found = [row[0] for row in table.call("remove_orphan_files", "dry_run => true", *listing)]
    if any(path.endswith(".metadata.json") for path in found):
        logger.warning("Orphan files stay in %s, since it may also hold another table", location)
        return
    paths = (leftovers.path_below(location, each) for each in found)
    ours = [path for path in paths if leftovers.is_ours(location, path, leftovers.ICEBERG)]
    if ours:  # the procedure takes only those that begin with the table's spelling of its folder
        spelt = [(f"{location.rstrip('/')}/{path}",) for path in ours]
        rows = table.spark.createDataFrame(spelt, "file_path string")
        with frames.view_of(rows.selectExpr("*", "timestamp_seconds(0) AS last_modified")) as view:
            table.call("remove_orphan_files", f"file_list_view => '{view}'")


def delete_unlisted(table: IcebergTable, location: str, paths: Iterable[str]) -> None:
    """Of these files in a local folder, which no commit that is under way may have written."""
    ours = [path for path in paths if leftovers.is_ours(location, path, leftovers.ICEBERG)]
    if not ours:
        return
    listed = {
        row[0].rpartition("/")[2]
        for name, column in (_LISTINGS.items() if table.state() else ())
        for row in table.spark.table(f"{table.name}.{name}").select(column).collect()
    }
    disk.delete(location, (path for path in ours if path.rpartition("/")[2] not in listed))
