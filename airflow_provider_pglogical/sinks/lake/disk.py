"""A lake table's files on a local disk. For any other location, these functions do nothing."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log.disk import flush

_CLOCK_SLACK = 2  # seconds, since file systems round their times
_FULL = re.compile("No space left on device|Disk quota exceeded")


def files_below(location: str) -> dict[str, float]:
    """The time at which each file was last written, by its path from the folder."""
    top, times = local_path(location), {}
    for parent, _, names in os.walk(top) if top else ():
        for file in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                times[os.path.relpath(file, top)] = file.stat().st_mtime
    return times


def written_since(location: str, time: float) -> list[str]:
    return [path for path, at in files_below(location).items() if at >= time - _CLOCK_SLACK]


def flush_since(location: str, time: float) -> None:
    """Flush the files written since this time, and their folders. Hadoop never does."""
    files = [Path(local_path(location) or "", path) for path in written_since(location, time)]
    for path in (*files, *{folder for file in files for folder in file.parents}):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            flush(path)


def delete(location: str, paths: Iterable[str]) -> None:
    """Delete files, with the checksum that Hadoop keeps beside each."""
    for file in (Path(local_path(location) or "", path) for path in paths):
        file.unlink(missing_ok=True)
        file.with_name(f".{file.name}.crc").unlink(missing_ok=True)


def delete_empty_partitions(location: str) -> None:
    """A partition's folder has the partition's value in its name."""
    top = local_path(location)
    for parent, _, _ in os.walk(top, topdown=False) if top else ():
        if "=" in os.path.relpath(parent, top):
            with contextlib.suppress(OSError):
                Path(parent).rmdir()


def is_full(error: Exception) -> bool:
    """By its text, which is all that Spark passes on."""
    return bool(_FULL.search(str(error)))


def write_error(location: str, error: Exception) -> TransientError:
    """For an `OSError`, or an error that `is_full`."""
    cause = match[0] if (match := _FULL.search(str(error))) else str(error).rstrip(".")
    return TransientError(
        f"Could not write {location}: {cause}. Check that the lake's storage and Spark's local "
        "folders are writable and not full, then retry."
    )
