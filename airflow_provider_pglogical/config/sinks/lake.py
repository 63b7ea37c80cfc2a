"""What the declarations of Iceberg and Delta sinks share."""

import re
from dataclasses import dataclass

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.layout import Layout, lake_name
from airflow_provider_pglogical.plan import lake_columns


@dataclass(frozen=True, kw_only=True)
class LakeSink(Sink):
    """A sink of typed tables, each of which is files in a folder."""

    typed = True
    needs_compaction = True

    def table_name(self, wanted: TableName) -> TableName:
        # Catalogs make folders of names, and readers parse those as URIs.
        return TableName(*(escaped(r"[^\w-]", part) for part in wanted))

    def layout(self, target: str, definition: Definition, options: Table) -> Layout:
        names = [column.name for column in definition.mirrored]
        partitioned = [column for *_, column in options.partitioning()]
        for name in (*options.column_types, *partitioned):
            if name not in names:
                raise ConfigurationError(
                    f"Its options name column {name!r}, but it has {names}. Correct its Table(...)."
                    + ("(" in name) * " Transforms are year, month, day, hour and bucket."
                )
        own_names = dict(zip(names, self.column_names(names), strict=True))
        return Layout(
            target,
            tuple(
                lake_columns.field_of(
                    definition,
                    column,
                    own_names[column.name],
                    options.column_types.get(column.name),
                )
                for column in definition.mirrored
            ),
            definition.key,
            typed=True,
            partition_by=tuple(options.partition_by),
            partition_columns=tuple(own_names[name] for name in partitioned),
            nearest=True,
        )

    def column_names(self, names: list[str]) -> list[str]:
        """The sink's names for a table's columns."""
        return [lake_name(name) for name in names]


def escaped(characters: str, name: str) -> str:
    """With each character of this class as its code: `a b` becomes `a_x20b`."""
    return re.sub(characters, lambda match: f"_x{ord(match[0]):02X}", name)
