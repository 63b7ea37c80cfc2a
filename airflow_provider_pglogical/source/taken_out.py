"""Tables that were taken out of the pipeline, though a sink keeps changes that no base can give.

A slip in the DAG file must not cost a history its versions. So the log goes on keeping such a
table's changes for the pipeline's retention, unless `exclude_tables` names it.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.selection import Selection, Table
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Manifest, TakenOut
from airflow_provider_pglogical.log.log import Log


def find(pipeline: Pipeline, log: Log, head: Manifest) -> dict[str, TakenOut]:
    """For the manifest after `head`."""
    selection, now = pipeline.selection, datetime.now(UTC)
    out = {
        name: entry.definition
        for name, entry in head.entries.items()
        if (name in head.tables or name in head.taken_out)
        and not selection.options(TableName.parse(name), entry.definition.ancestors)
    }
    sinks = (sink for sink in pipeline.sinks if sink.keeps_past and out)
    kept = {name for sink in sinks for name in receipts.read(log, sink).watermarks}
    found = {
        name: head.taken_out.get(name, TakenOut(head.end, now)) for name in out if name in kept
    }
    # Each is listed once at least, so that the changes that were captured get applied.
    recent = {name for name, each in found.items() if now < each.time + pipeline.retention}
    return {
        name: replace(
            each, followed=each.followed and name in recent and _may_follow(selection, out[name])
        )
        for name, each in found.items()
        if name in recent or name in head.tables
    }


def _may_follow(selection: Selection, table: Definition) -> bool:
    excluded = selection.excludes(TableName.parse(table.name), table.ancestors)
    return not (excluded or table.problem or (table.hash_key_id and not selection.hash_conn_id))


def last_definitions(head: Manifest) -> dict[str, Definition]:
    """Of all tables that the last capture followed."""
    followed = (name for name, each in head.taken_out.items() if each.followed)
    return {name: head.departed[name].definition for name in followed} | head.definitions


def with_followed(
    selection: Selection, earlier: Mapping[str, Definition], out: Mapping[str, TakenOut]
) -> Selection:
    """With an entry for each that is still followed, which protects what its last one did."""
    entries = (
        Table(
            name,
            exclude_columns=[column for column, attnum in table.excluded.items() if attnum],
            hash_columns=[column.name for column in table.columns if column.hashed],
            append_only=table.append_only,
        )
        for name, each in out.items()
        if each.followed and (table := earlier[name])
    )
    return replace(selection, tables=(*selection.tables, *entries)) if out else selection
