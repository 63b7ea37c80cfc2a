"""What the declarations of Iceberg and Delta sinks share."""

import re
from dataclasses import dataclass

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.sinks.sink import Sink

_RESERVED = re.compile(
    r"(_cdc_.*|_file|_pos|_partition|_spec_id|_deleted|_row_id|_last_updated_sequence_number)_*"
)


@dataclass(frozen=True, kw_only=True)
class LakeSink(Sink):
    """A sink of typed tables, each of which is files in a folder."""

    typed = True
    needs_compaction = True

    def table_name(self, wanted: TableName) -> TableName:
        # Catalogs make folders of names, and readers parse those as URIs.
        return TableName(*(escaped(r"[^\w-]", part) for part in wanted))

    def column_names(self, names: list[str]) -> list[str]:
        return [lake_name(name) for name in names]


def lake_name(name: str) -> str:
    """A column's name in a lake, where ours and Iceberg's metadata columns are taken."""
    return name + "_" if _RESERVED.fullmatch(name) else name


def escaped(characters: str, name: str) -> str:
    """With each character of this class as its code: `a b` becomes `a_x20b`."""
    return re.sub(characters, lambda match: f"_x{ord(match[0]):02X}", name)
