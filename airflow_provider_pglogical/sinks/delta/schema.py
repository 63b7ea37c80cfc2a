"""A Delta table's metadata: its columns, comments, partitioning and properties."""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from airflow_provider_pglogical.kernel.records import RESCUED_TYPE, column_types
from airflow_provider_pglogical.kernel.values.lake_types import arrow_type
from airflow_provider_pglogical.log.layout import RESCUED, Layout
from airflow_provider_pglogical.sinks.delta import features, watermarks
from airflow_provider_pglogical.sinks.delta.log import Action, Fields, Snapshot
from airflow_provider_pglogical.sinks.interface import Commit
from airflow_provider_pglogical.sinks.lake import history

_NAMES = {"int": "integer", "bigint": "long"}  # where Delta's differ from Spark's
_INTEGERS = {"byte": pa.int8(), "short": pa.int16(), "integer": pa.int32(), "long": pa.int64()}


def arrow_schema(table: Snapshot, layout: Layout) -> pa.Schema:
    """The layout's columns, and those that someone else has added."""
    own = [(name, arrow_type(kind)) for name, kind in column_types(layout).items()]
    others = [(each["name"], _arrow_type(each["type"])) for each in other_columns(table, layout)]
    return pa.schema(own + others)


def other_columns(table: Snapshot, layout: Layout) -> list[Fields]:
    own = column_types(layout)
    return [column for column in table.columns if column["name"] not in own]


def fits(table: Snapshot, old: Layout, new: Layout) -> bool:
    """Whether the table has the old layout's columns, and none in the way of the new one's."""
    stored = {column["name"]: column["type"] for column in table.columns}
    taken = {column["name"].lower() for column in other_columns(table, old)}
    return taken.isdisjoint(field.name.lower() for field in new.fields) and all(
        stored.get(name) == _delta_type(kind) for name, kind in column_types(old).items()
    )


def old_names(commit: Commit) -> dict[str, str]:
    """What each of the layout's columns was called before this commit, if it was there."""
    before = {f.attnum: f.name for f in commit.previous.layout.fields} if commit.previous else {}
    kept = {f.name: before[f.attnum] for f in commit.layout.fields if f.attnum in before}
    return kept | {RESCUED: RESCUED}


def changes(table: Snapshot, commit: Commit, partition_columns: Sequence[str]) -> list[Action]:
    """The `protocol` and `metaData` actions that this commit needs, which mostly are none."""
    layout, old = commit.layout, commit.previous.layout if commit.previous else None
    comments = layout.changed_comments(old) | (layout.comments if commit.replace else {})
    properties, asked = features.split(commit.options.properties)
    kept = {k: v for k, v in table.properties.items() if k not in watermarks.OLD_PROPERTIES}
    kept |= {} if table.get("metaData") else {history.RATIO: "1"}
    stored = table.get("metaData") or {
        "id": str(uuid.uuid4()),
        "format": {"provider": "parquet", "options": {}},
        "createdTime": int(time.time() * 1000),
    }
    metadata = _commented(stored, "description", comments, "") | {
        "partitionColumns": list(partition_columns),
        "configuration": kept | properties,
    }
    notes, before = (
        {each["name"]: each.get("metadata") for each in table.columns},
        old_names(commit),
    )
    columns = [
        {
            "name": name,
            "type": _delta_type(kind),
            "nullable": True,
            "metadata": _commented(notes.get(before.get(name)) or {}, "comment", comments, name),
        }
        for name, kind in column_types(layout).items()
    ]
    columns += other_columns(table, old) if old and not commit.replace else []
    if columns != table.columns:
        metadata["schemaString"] = json.dumps({"type": "struct", "fields": columns})
    protocol = features.protocol_for(table.only("protocol").after([("metaData", metadata)]), asked)
    wanted = [("protocol", protocol), ("metaData", metadata)]
    return [(kind, fields) for kind, fields in wanted if fields != table.get(kind)]


def _commented(fields: Fields, key: str, comments: dict[str, str | None], name: str) -> Fields:
    fields = fields | {key: comments.get(name, fields.get(key))}
    return {key: value for key, value in fields.items() if value is not None}


def _delta_type(kind: str) -> Any:
    if kind.startswith("array<"):
        return {"type": "array", "elementType": _delta_type(kind[6:-1]), "containsNull": True}
    if kind == RESCUED_TYPE:  # there is no other map
        return {
            "type": "map",
            "keyType": "string",
            "valueType": "string",
            "valueContainsNull": True,
        }
    return _NAMES.get(kind, kind)


def _arrow_type(kind: Any) -> pa.DataType:
    match kind:
        case {"type": "array"}:
            return pa.list_(_arrow_type(kind["elementType"]))
        case {"type": "map"}:
            return pa.map_(_arrow_type(kind["keyType"]), _arrow_type(kind["valueType"]))
        case {"type": "struct"}:
            return pa.struct([(each["name"], _arrow_type(each["type"])) for each in kind["fields"]])
    return _INTEGERS[kind] if kind in _INTEGERS else arrow_type(kind)
