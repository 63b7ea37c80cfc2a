"""What a task has moved, for Airflow's OpenLineage provider, which need not be installed.

Datasets have the names that OpenLineage's own integrations give them, so that graphs join up. The
provider asks in a fork, with little time, so the task gathers everything beforehand.
"""

import importlib.util
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.layout import RESCUED, Layout

if TYPE_CHECKING:
    from airflow_provider_pglogical.bound_pipeline import BoundPipeline

logger = logging.getLogger(__name__)


class Name(NamedTuple):
    """What identifies a dataset."""

    namespace: str
    name: str


@dataclass(frozen=True)
class Flow:
    """One source table, and where a task has taken its rows."""

    source: Name
    definition: Definition
    output: Name
    layout: Layout | None = None  # None if the output is the log
    rows: int = 0


def gather(bound: "BoundPipeline", step: str, sink_name: str | None, report: Any) -> list[Flow]:
    """The flows of a step's report. Lineage never fails a task."""
    if importlib.util.find_spec("airflow.providers.openlineage") is None:
        return []
    try:
        if step == "apply":
            return _into_sink(bound, bound.pipeline.sink(sink_name), report.tables)
        if step in ("capture", "snapshot"):
            return _into_log(bound, report.changes if step == "capture" else report.rows)
    except Exception as error:
        logger.warning("This task reports no lineage: %s", error)
    return []


def facets(flows: Sequence[Flow]) -> Any:
    """The provider's `OperatorLineage`."""
    from airflow.providers.openlineage.extractors import OperatorLineage
    from openlineage.client.event_v2 import InputDataset, OutputDataset
    from openlineage.client.facet_v2 import output_statistics_output_dataset as statistics

    inputs = [
        InputDataset(*flow.source, facets={"schema": _schema(_source_columns(flow))})
        for flow in flows
    ]
    outputs = {
        flow.output: OutputDataset(
            *flow.output,
            facets=_table_facets(flow, flow.layout) if flow.layout else {},
            outputFacets={
                "outputStatistics": statistics.OutputStatisticsOutputDatasetFacet(
                    rowCount=flow.rows if flow.layout else sum(each.rows for each in flows)
                )
            },
        )
        for flow in flows
    }
    return OperatorLineage(inputs=inputs, outputs=list(outputs.values()))


def _into_log(bound: "BoundPipeline", rows: dict[str, int]) -> list[Flow]:
    source, tables = bound.source.parameters(), bound.log.head().tables
    log = _of_folder(bound.pipeline.log_uri)
    return [
        Flow(_of_postgres(source, name), tables[name].definition, log, rows=count)
        for name, count in rows.items()
        if name in tables
    ]


def _into_sink(bound: "BoundPipeline", sink: Sink, reports: dict[str, Any]) -> list[Flow]:
    from airflow_provider_pglogical.log import receipts

    source, tables = bound.source.parameters(), bound.log.head().tables
    marks, flows = receipts.read(bound.log, sink).watermarks, []
    databases = [bound.connections.postgres(each) for each in sink.database_conn_ids]
    for name in (name for name in reports if name in tables and name in marks):
        layout, report = marks[name].layout, reports[name]
        target = TableName.parse(layout.target)
        if databases:
            output = _of_postgres(databases[0], layout.target)
        elif entry := sink.catalog_entry(target):
            output = Name(*entry)
        else:
            output = _of_folder("/".join([(sink.location or "").rstrip("/"), *target]))
        rows = report.inserts + report.updates + report.deletes
        flows.append(
            Flow(_of_postgres(source, name), tables[name].definition, output, layout, rows)
        )
    return flows


def _of_postgres(parameters: dict[str, Any], table: str) -> Name:
    server = f"postgres://{parameters.get('host', 'localhost')}:{parameters.get('port', 5432)}"
    database = parameters.get("dbname") or parameters.get("user", "")
    return Name(server, ".".join([database, *TableName.parse(table)]))


def _of_folder(uri: str) -> Name:
    if path := local_path(uri):
        return Name("file", path)
    scheme, _, rest = uri.partition("://")
    bucket, _, key = rest.partition("/")
    return Name(f"{'s3' if scheme.startswith('s3') else scheme}://{bucket}", key or "/")


def _source_columns(flow: Flow) -> dict[str, str]:
    return {column.name: column.type_sql for column in flow.definition.mirrored}


def _schema(columns: dict[str, str]) -> Any:
    from openlineage.client.facet_v2 import schema_dataset as schema

    fields = [schema.SchemaDatasetFacetFields(name, kind) for name, kind in columns.items()]
    return schema.SchemaDatasetFacet(fields)


def _table_facets(flow: Flow, layout: Layout) -> dict[str, Any]:
    from openlineage.client.facet_v2 import column_lineage_dataset as lineage

    from airflow_provider_pglogical.plan.modes import mode_of

    columns = {field.name: field.type for field in layout.fields}
    if not mode_of(layout).has_source_columns:
        return {"schema": _schema(columns)}
    origins = {}
    for field in layout.fields:
        if column := flow.definition.by_attnum.get(field.attnum):
            kind = "TRANSFORMATION" if field.hashed else "IDENTITY"
            how = lineage.Transformation("DIRECT", kind, masking=field.hashed or None)
            origin = lineage.InputField(*flow.source, column.name, [how])
            origins[field.name] = lineage.Fields([origin])
    rescued = {RESCUED: "map<string,string>"} if layout.typed else {}
    return {
        "schema": _schema(columns | rescued),
        "columnLineage": lineage.ColumnLineageDatasetFacet(origins),
    }
