"""A table's folder must be its own, since maintenance deletes the files that the table lacks."""

import os
from collections.abc import Iterator
from pathlib import Path

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.errors import PglogicalError

ICEBERG, DELTA, _LOG = "an Iceberg table", "a Delta table", "a pipeline's log"


def require_own(location: str, *formats: str) -> None:
    """Raise if a local folder holds a log or any table, other than its own one in these formats."""
    if (path := local_path(location)) is None:
        return
    for kind, root in _residents(Path(path)):
        if kind not in formats or root != Path(path):
            raise PglogicalError(
                f"The table's folder {path} holds {kind}, at {root}, whose files its maintenance "
                "would delete. It needs a folder of its own. Give the sink another warehouse, or "
                "the table another name with Table(rename_to=...)."
            )


def _residents(top: Path) -> Iterator[tuple[str, Path]]:
    for parent, folders, files in os.walk(top):
        if "_delta_log" in folders:
            folders.remove("_delta_log")
            yield DELTA, Path(parent)
        if any(name.endswith((".metadata.json", ".metadata.json.gz")) for name in files):
            yield ICEBERG, Path(parent).parent
        if "log.json" in files:
            yield _LOG, Path(parent)
