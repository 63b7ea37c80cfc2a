"""Take turns at a table in a local folder, where two commits at once can both believe they won."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log.disk import make_folder


@contextlib.contextmanager
def locked(warehouse: str | None, target: str) -> Iterator[None]:
    """Without a folder, this does nothing: catalogs and other stores commit atomically."""
    if warehouse is None:
        yield
        return
    make_folder(Path(warehouse))
    lock = filelock.FileLock(Path(warehouse, f".pglogical-{serialization.digest(target)}.lock"))
    try:
        with lock.acquire(timeout=3600):
            yield
    except filelock.Timeout:
        raise TransientError(
            f"Another job has held {target} for an hour. End it, and retry."
        ) from None
