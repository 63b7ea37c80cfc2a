"""What a step has moved, in OpenLineage's terms. Import this only if its provider is installed.

Datasets have the names that OpenLineage's own integrations give them, so that graphs join up.
"""

from collections import defaultdict
from typing import Any

from airflow.providers.openlineage.extractors import OperatorLineage
from openlineage.client.event_v2 import InputDataset, OutputDataset
from openlineage.client.facet_v2 import column_lineage_dataset as column_lineage
from openlineage.client.facet_v2 import output_statistics_output_dataset as statistics
from openlineage.client.facet_v2 import schema_dataset as schema

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.layout import RESCUED, Layout
from airflow_provider_pglogical.plan.modes import mode_of

_Name = tuple[str, str]  # a dataset's namespace and name


def of_step(bound: BoundPipeline, step: str, sink_name: str | None, report: Any) -> Any:
    if step not in ("capture", "snapshot", "apply"):
        return None
    source, tables = bound.source.parameters(), bound.log.head().definitions
    if step != "apply":
        rows = report.changes if step == "capture" else report.rows
        inputs = [_input(source, tables[name]) for name in rows if name in tables]
        total = sum(count for name, count in rows.items() if name in tables)
        log = _output(_of_folder(bound.pipeline.log_uri), total, {})
        return OperatorLineage(inputs=inputs, outputs=[log] if inputs else [])
    sink, lineage = bound.pipeline.sink(sink_name), OperatorLineage()
    marks = receipts.read(bound.log, sink).watermarks
    databases = [bound.connections.postgres(each) for each in sink.database_conn_ids]
    sources = defaultdict(list)  # a merged table has many
    for name in (name for name in report.tables if name in tables and name in marks):
        sources[marks[name].layout.table].append(name)
        lineage.inputs.append(_input(source, tables[name]))
    for names in sources.values():
        name, layout = names[0], marks[names[0]].layout
        rows = sum(e.inserts + e.updates + e.deletes for e in map(report.tables.get, names))
        facets = {} if layout.member else _facets(_of_postgres(source, name), tables[name], layout)
        lineage.outputs.append(_output(_of_target(sink, databases, layout), rows, facets))
    return lineage


def _input(source: dict[str, Any], table: Definition) -> Any:
    columns = {column.name: column.type_sql for column in table.mirrored}
    return InputDataset(*_of_postgres(source, table.name), facets={"schema": _schema(columns)})


def _output(name: _Name, rows: int, facets: dict[str, Any]) -> Any:
    count = statistics.OutputStatisticsOutputDatasetFacet(rowCount=rows)
    return OutputDataset(*name, facets=facets, outputFacets={"outputStatistics": count})


def _of_target(sink: Sink, databases: list[dict[str, Any]], layout: Layout) -> _Name:
    if databases:
        return _of_postgres(databases[0], layout.table)
    target, warehouse = TableName.parse(layout.table), (sink.location or "").rstrip("/")
    return sink.catalog_entry(target) or _of_folder("/".join([warehouse, *target]))


def _of_postgres(parameters: dict[str, Any], table: str) -> _Name:
    server = f"postgres://{parameters.get('host', 'localhost')}:{parameters.get('port', 5432)}"
    database = parameters.get("dbname") or parameters.get("user", "")
    return server, ".".join([database, *TableName.parse(table)])


def _of_folder(uri: str) -> _Name:
    if path := local_path(uri):
        return "file", path
    scheme, _, rest = uri.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{'s3' if scheme.startswith('s3') else scheme}://{bucket}", key or "/"


def _schema(columns: dict[str, str]) -> Any:
    fields = [schema.SchemaDatasetFacetFields(name, kind) for name, kind in columns.items()]
    return schema.SchemaDatasetFacet(fields)


def _facets(source: _Name, table: Definition, layout: Layout) -> dict[str, Any]:
    """A sink table's schema, and the source column of each of its columns."""
    columns = {field.name: field.type for field in layout.fields}
    if not mode_of(layout).has_source_columns:
        return {"schema": _schema(columns)}
    origins = {}
    for field in layout.fields:
        if column := table.by_attnum.get(field.attnum):
            kind = "TRANSFORMATION" if field.hashed else "IDENTITY"
            how = column_lineage.Transformation("DIRECT", kind, masking=field.hashed or None)
            origin = column_lineage.InputField(*source, column.name, [how])
            origins[field.name] = column_lineage.Fields([origin])
    rescued = {RESCUED: "map<string,string>"} if layout.typed else {}
    return {
        "schema": _schema(columns | rescued),
        "columnLineage": column_lineage.ColumnLineageDatasetFacet(origins),
    }
