"""Which of the files that a table does not list were written for it, and so may be deleted.

Such a file has a name that one of our writers gives, lies where that writer puts it, and, if it
holds rows, has the column that only our tables have. Any other file is somebody else's.
"""

import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_pglogical.config.locations import folder, local_path
from airflow_provider_pglogical.log.layout import RESCUED

_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_TAG = re.compile(r"pglogical-[0-9a-f]{16}-")
_STAMP = re.compile(rf"{_TAG.pattern}([0-9a-f]{{12}})_(\d+)_")
_PARTITIONS = r"([^/]+=[^/]*/)*"
ICEBERG = re.compile(
    rf"data/([01]+/)*{_PARTITIONS}([01]+-)?"  # the digits are those of the object storage layout
    rf"({_TAG.pattern}\w+|(\d+-\d+-)?{_UUID}(-\d+)*)(-deletes)?\.(parquet|avro|orc|puffin)"
    rf"|metadata/(snap-\d+-\d+-)?({_TAG.pattern}\w+|{_UUID})(-m\d+)?\.(avro|staged)"
)
DELTA = re.compile(
    rf"(_change_data/)?{_PARTITIONS}([A-Za-z0-9]{{2}}/)?"  # those two are a random prefix
    rf"((part|cdc)-\d+-{_UUID}[-.]c\d+(\.\w+)?\.parquet|deletion_vector_{_UUID}\.bin)"
)


def new_tag() -> str:
    """What the names of all the Arrow writer's files for one commit have in common."""
    return f"pglogical-{uuid.uuid4().hex[:16]}-"


def stamped(tag: str, table: uuid.UUID, sequence_number: int) -> str:
    """The tag of files that can only be committed with this sequence number, to this table."""
    return f"{tag}{table.hex[-12:]}_{sequence_number}_"


def is_settled(path: str, table: uuid.UUID, sequence_number: int) -> bool:
    """Whether a file has been committed by this sequence number, or never will be."""
    stamp = _STAMP.search(path.rpartition("/")[2])
    return bool(stamp and stamp[1] == table.hex[-12:] and int(stamp[2]) <= sequence_number)


def new_name(tag: str) -> str:
    return f"{tag}{uuid.uuid4().hex[:16]}"


def is_tagged(path: str) -> bool:
    return bool(_TAG.search(path.rpartition("/")[2]))


def path_below(location: str, file: str) -> str:
    """A file's path from the table's folder, however either is spelt."""
    return (folder(file) or "").removeprefix(folder(location) or "").rstrip("/")


def is_ours(
    location: str,
    path: str,
    names: re.Pattern[str],
    open_file: Callable[[str], Any] | None = None,
) -> bool:
    """`path` is from the table's folder. Without `open_file`, a remote file goes by its name."""
    if not names.fullmatch(path):
        return False
    if is_tagged(path) or not path.endswith(".parquet") or path.endswith("-deletes.parquet"):
        return True
    if not (open_file or local_path(location)):
        return True
    try:
        with (open_file or _open_local)(f"{location}/{path}") as file:
            return _has_our_column(file)
    except FileNotFoundError:
        return False


def _open_local(location: str) -> IO[bytes]:
    return Path(local_path(location) or "").open("rb")


def _has_our_column(file: IO[bytes]) -> bool:
    """A Parquet file whose writer died has no footer, and is of no use to anyone."""
    try:
        return RESCUED in pq.read_schema(file).names
    except pa.ArrowInvalid:
        file.seek(0)
        return file.read(4) in (b"PAR1", b"")
