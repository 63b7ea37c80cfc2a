"""Records: the rows that the decoder hands to Spark, and the names of their columns.

An insert or update gives a record with values. A delete gives a tombstone, with the key alone. A
key change gives both, under one ordinal. Without a key, a tombstone has the whole old row.
Columns are named by attnum, so that no name from the source ever has to be parsed.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from airflow_provider_pglogical.kernel.lake_types import arrow_type
from airflow_provider_pglogical.log.layout import Field, Layout

ORDINAL = "ordinal"
TOMBSTONE = "tombstone"
NEW_KEY = "new_key"  # the key had no row before this record
KEY_CHANGED = "key_changed"  # either half of a key change
COMMIT_LSN, COMMIT_TIME = "commit_lsn", "commit_time"  # only where the decoder stamps records
COPIES = "copies"  # how many equal rows to remove from a table without a key


def value(attnum: int) -> str:
    return f"c{attnum}"


def rescued(attnum: int) -> str:
    """The text of a value that its type cannot hold."""
    return f"r{attnum}"


def unchanged(attnum: int) -> str:
    """True where the server left out an unchanged TOAST value."""
    return f"u{attnum}"


def start_key(attnum: int) -> str:
    """The key that the row had when the range began."""
    return f"o{attnum}"


@dataclass(frozen=True)
class RecordSchema:
    """Which columns records have. Only the fields that need them get the extra ones."""

    layout: Layout
    unchanged: tuple[int, ...] = ()
    rescued: tuple[int, ...] = ()

    @property
    def keys(self) -> list[str]:
        return [value(attnum) for attnum in self.layout.key]

    @property
    def values(self) -> list[str]:
        return [value(f.attnum) for f in self.layout.fields] + list(map(rescued, self.rescued))

    def of(self, attnums: Iterable[int]) -> list[str]:
        """The columns that hold these fields' values, rescued or not."""
        return [name for n in attnums for name in (value(n), *([rescued(n)] * (n in self.rescued)))]

    def type(self, field: Field) -> str:
        return field.type if self.layout.typed else "string"

    @property
    def types(self) -> dict[str, str]:
        return {
            ORDINAL: "bigint",
            **dict.fromkeys((TOMBSTONE, NEW_KEY, KEY_CHANGED), "boolean"),
            **{value(field.attnum): self.type(field) for field in self.layout.fields},
            **dict.fromkeys(map(rescued, self.rescued), "string"),
            **dict.fromkeys(map(unchanged, self.unchanged), "boolean"),
        }

    def batch(self, columns: dict[str, pa.Array], names: list[str]) -> pa.RecordBatch:
        """Flags that are absent are false, and other columns null."""
        size, types = len(columns[ORDINAL]), self.types
        flags = {TOMBSTONE, NEW_KEY, KEY_CHANGED, *map(unchanged, self.unchanged)}

        def column(name: str) -> pa.Array:
            if name in columns:
                return columns[name]
            return (
                pa.repeat(False, size) if name in flags else pa.nulls(size, arrow_type(types[name]))
            )

        return pa.record_batch([column(name) for name in names], names)
