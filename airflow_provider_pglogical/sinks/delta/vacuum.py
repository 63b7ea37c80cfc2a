"""Delete a Delta table's unused files, and the entries of its log that tell of them."""

import json
import re
from collections.abc import Callable, Collection, Mapping

from pyspark.sql import SparkSession

from airflow_provider_pglogical.sinks.lake import disk, frames, leftovers
from airflow_provider_pglogical.spark.sql import literal, quoted

# With these, each commit makes a checkpoint, which forgets all files that have been removed.
_FORGETFUL = {
    "delta.deletedFileRetentionDuration": "interval 0 seconds",
    "delta.checkpointInterval": "1",
}
_SET_ASIDE = "pglogical.usual-properties"
_INVENTORY = "path string, length long, isDir boolean, modificationTime long"
_ENTRY = re.compile(r"(?:.*/)?(\d{20})\.(.+)")


def unused_files(spark: SparkSession, location: str) -> list[str]:
    """Our files among those that VACUUM would delete, which is any that the table does not list."""
    found = spark.sql(f"VACUUM {quoted('delta', location)} DRY RUN").collect()
    return [
        row.path
        for row in found
        if leftovers.is_ours(location, leftovers.path_below(location, row.path), leftovers.DELTA)
    ]


def delete(
    spark: SparkSession, location: str, files: list[str], run: Callable[[str], None]
) -> None:
    """`run` runs a statement that commits."""
    if not files:
        return
    rows = [(file, 0, False, 0) for file in files]
    inventory = spark.createDataFrame(rows, _INVENTORY)
    with frames.view_of(inventory) as view:
        run(f"VACUUM {quoted('delta', location)} USING INVENTORY (SELECT * FROM {view})")
    disk.delete_empty_partitions(location)


def delete_uncommitted(location: str, before: Collection[str]) -> None:
    """The new files of a write to a local disk that has failed, which Delta leaves."""
    new = disk.files_below(location).keys() - before
    disk.delete(location, [p for p in new if leftovers.is_ours(location, p, leftovers.DELTA)])


def delete_log_before(location: str, version: int) -> bool:
    """Whether that could be done: on a local disk, and if this version has a checkpoint.

    Delta's own cleanup keeps at least a day's entries. They have each file's bounds and partition.
    """
    log = f"{location}/_delta_log"
    entries = [match for path in disk.files_below(log) if (match := _ENTRY.fullmatch(path))]
    if not any(int(each[1]) == version and each[2].startswith("checkpoint.") for each in entries):
        return False
    disk.delete(log, sorted(each[0] for each in entries if int(each[1]) < version))
    return True


def forgetful(properties: Mapping[str, str]) -> dict[str, str]:
    """The properties to set before an erasure. They keep the usual ones, in case the job dies."""
    usual = json.dumps({key: properties.get(key) for key in _FORGETFUL})
    return _FORGETFUL | {_SET_ASIDE: properties.get(_SET_ASIDE, usual)}


def restoring(properties: Mapping[str, str]) -> list[str]:
    """The clauses of ALTER TABLE that undo `forgetful`, given what that returned."""
    usual = json.loads(properties[_SET_ASIDE])
    had = {key: value for key, value in usual.items() if value is not None}
    lacked = ", ".join(map(literal, [*usual.keys() - had.keys(), _SET_ASIDE]))
    return [frames.set_properties(had)] * bool(had) + [f"UNSET TBLPROPERTIES IF EXISTS ({lacked})"]
