"""Take turns at a table in a local folder, where two commits at once can both believe they won."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log.disk import make_folder
from airflow_provider_pglogical.waiting import wait_until


@contextlib.contextmanager
def locked(warehouse: str | None, target: str) -> Iterator[None]:
    """Without a folder, this does nothing: catalogs and other stores commit atomically."""
    if warehouse is None:
        yield
        return
    make_folder(Path(warehouse))
    with Path(warehouse, f".pglogical-{serialization.digest(target)}.lock").open("a") as file:

        def acquired() -> bool:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            return False

        if not wait_until(acquired, timeout=3600):
            raise TransientError(f"Another job has held {target} for an hour. End it, and retry.")
        yield
