"""Read an Iceberg table of a file-system catalog with PyIceberg."""

from pathlib import Path

from pyiceberg.table import StaticTable


def iceberg_version(folder: Path | str) -> int:
    """The number of the newest metadata file, which counts commits. Without a table, 0."""
    files = Path(folder, "metadata").glob("v*.metadata.json")
    return max((int(file.name[1:].split(".")[0]) for file in files), default=0)


def iceberg_table(folder: Path | str) -> StaticTable:
    (newest,) = Path(folder, "metadata").glob(f"v{iceberg_version(folder)}.*metadata.json")
    return StaticTable.from_metadata(str(newest))
