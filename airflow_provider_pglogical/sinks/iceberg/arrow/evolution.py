"""The Iceberg schema and partition spec that a layout calls for, given those that a table has."""

# PyIceberg's models take their fields' names, but are typed by their aliases.
# mypy: disable-error-code="call-arg"

import itertools
from collections.abc import Iterator
from typing import Any

from pyiceberg import transforms, types
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.schema import Schema, make_compatible_name
from pyiceberg.table import update as u
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.kernel.edit import DivergedError
from airflow_provider_pglogical.kernel.records import column_types
from airflow_provider_pglogical.log.layout import RESCUED, Layout, wider
from airflow_provider_pglogical.sinks.iceberg import marks
from airflow_provider_pglogical.sinks.iceberg.arrow.updates import RenameClashingPartitionFields
from airflow_provider_pglogical.sinks.iceberg.column_metrics import metrics_of_others
from airflow_provider_pglogical.sinks.interface import Commit

_PRIMITIVES = {
    "string": types.StringType(),
    "binary": types.BinaryType(),
    "boolean": types.BooleanType(),
    "int": types.IntegerType(),
    "bigint": types.LongType(),
    "float": types.FloatType(),
    "double": types.DoubleType(),
    "date": types.DateType(),
    "timestamp_ntz": types.TimestampType(),
    "timestamp": types.TimestamptzType(),
}
_TRANSFORMS = {
    None: transforms.IdentityTransform,
    "year": transforms.YearTransform,
    "month": transforms.MonthTransform,
    "day": transforms.DayTransform,
    "hour": transforms.HourTransform,
}


def new_table(commit: Commit) -> tuple[Schema, PartitionSpec, dict[str, str]]:
    """The schema, spec and properties of a table that a commit creates."""
    schema = schema_for(None, None, commit.layout, emptied=True)
    spec = spec_for(None, schema, commit.layout, commit.options)
    return schema, spec, marks.DEFAULTS | _properties(commit)


def updates_for(table: TableMetadata, commit: Commit) -> Iterator[Any]:
    """What gives a table the commit's layout and properties."""
    old, layout = commit.previous.layout if commit.previous else None, commit.layout
    schema = schema_for(table, old, layout, emptied=commit.replace or not old)
    if schema.fields != table.schema().fields:
        # A REST catalog gives a schema that it already has its earlier id.
        if (same := next((each for each in table.schemas if each == schema), None)) is None:
            next_id = max(each.schema_id for each in table.schemas) + 1
            same = schema.model_copy(update={"schema_id": next_id})
            yield u.AddSchemaUpdate(schema=same)
        yield u.SetCurrentSchemaUpdate(schema_id=same.schema_id)
    if not old or (commit.replace and (old.partition_by or layout.partition_by)):
        spec = spec_for(table, schema, layout, commit.options)
        if spec.spec_id not in table.specs():
            yield u.AddPartitionSpecUpdate(spec=spec)
        yield u.SetDefaultSpecUpdate(spec_id=spec.spec_id)
    if (renaming := RenameClashingPartitionFields(schema)).changed_fields(table):
        yield renaming
    if not {field.source_id for field in table.sort_order().fields} <= schema.field_ids:
        if table.sort_order_by_id(UNSORTED_SORT_ORDER.order_id) is None:
            yield u.AddSortOrderUpdate(sort_order=UNSORTED_SORT_ORDER)
        yield u.SetDefaultSortOrderUpdate(sort_order_id=UNSORTED_SORT_ORDER.order_id)
    if not (properties := _properties(commit)).items() <= table.properties.items():
        yield u.SetPropertiesUpdate(updates=properties)
    if stale := metrics_of_others(table.properties, schema.column_names):
        yield u.RemovePropertiesUpdate(removals=stale)


def _properties(commit: Commit) -> dict[str, str]:
    # The format's version is given as a property, but stored apart from them.
    given = {k: v for k, v in commit.options.properties.items() if k != "format-version"}
    comments = commit.layout.changed_comments(commit.previous.layout if commit.previous else None)
    return {"comment": comments[""] or ""} | given if "" in comments else given


def lake_type(kind: types.IcebergType) -> str | None:
    """An Iceberg type as layouts spell it. None for one that no layout has."""
    if isinstance(kind, types.ListType):
        return f"array<{lake_type(kind.element_type)}>"
    if isinstance(kind, types.MapType):
        return f"map<{lake_type(kind.key_type)},{lake_type(kind.value_type)}>"
    if isinstance(kind, types.DecimalType):
        return f"decimal({kind.precision},{kind.scale})"
    return next((name for name, each in _PRIMITIVES.items() if each == kind), None)


def schema_for(
    table: TableMetadata | None, old: Layout | None, new: Layout, *, emptied: bool
) -> Schema:
    """Columns keep their field ids where they can. An emptied table has the layout's alone."""
    ids = itertools.count(table.last_column_id + 1 if table else 1)
    actual = {field.name: field for field in table.schema().fields} if table else {}
    old_names = {field.attnum: field.name for field in old.fields} if old else {}
    had = {field.name: old_names.pop(field.attnum, None) for field in new.fields}
    had[RESCUED], columns = RESCUED, []
    for name, kind in column_types(new).items():
        # A job of the SQL writer may have altered the columns, and died before its commit.
        present = actual.pop(name if name in actual else had[name] or "", None)
        present_kind = present and lake_type(present.field_type)
        if present and present_kind == kind:
            columns.append(_with(present, name=name))
        elif present and wider(present_kind or "", kind):
            columns.append(_with(present, name=name, field_type=_type(kind, ids)))
        elif emptied or not (present or had[name]):
            columns.append(types.NestedField(next(ids), name, _type(kind, ids), required=False))
        else:
            raise DivergedError(f"{new.target} lacks column {name!r} of type {kind}.")
    comments = new.changed_comments(old) | new.comments
    columns = [_with(c, doc=comments.get(c.name, c.doc)) for c in columns]
    theirs = [field for name, field in actual.items() if name not in old_names.values()]
    fields = (*columns, *([] if emptied else theirs))
    return table.schema() if table and fields == table.schema().fields else Schema(*fields)


def _with(field: types.NestedField, **changes: Any) -> types.NestedField:
    """Mostly it is as it is to be, and PyIceberg's models are slow to make."""
    is_so = all(getattr(field, name) == value for name, value in changes.items())
    return field if is_so else field.model_copy(update=changes)


def spec_for(
    table: TableMetadata | None, schema: Schema, layout: Layout, options: Table
) -> PartitionSpec:
    """One of the table's own specs, or a new one whose fields clash with none of theirs."""
    specs = table.partition_specs if table else []
    known = {(f.source_id, str(f.transform)): f for spec in specs for f in spec.fields}
    ids = itertools.count(((table and table.last_partition_id) or 999) + 1)
    taken = {f.name for spec in specs for f in spec.fields}
    columns = {field.name: field for field in schema.fields}
    fields = []
    partitioning = options.partitioning() if layout.partition_by else []
    for (kind, number, _), name in zip(partitioning, layout.partition_columns, strict=True):
        column = columns[name]
        transform = transforms.BucketTransform(number) if number else _TRANSFORMS[kind]()
        if not transform.can_transform(column.field_type):
            raise ConfigurationError(
                f"Iceberg cannot partition column {name!r}, which is {column.field_type}, by "
                f"{transform}. Correct its partition_by."
            )
        field = known.get((column.field_id, str(transform)))
        own = None if kind else name  # only an identity field may have a column's name
        if field is None or (field.name in columns and field.name != own):
            label = make_compatible_name(f"{name}_{kind}" if kind else name)
            while label in taken or (label in columns and label != own):
                label += "_"
            taken.add(label)
            field = PartitionField(column.field_id, next(ids), transform, label)
        fields.append(field)
    same = next((spec for spec in specs if spec.fields == tuple(fields)), None)
    next_id = max((spec.spec_id for spec in specs), default=-1) + 1
    return PartitionSpec(*fields, spec_id=next_id) if same is None else same


def _type(kind: str, ids: Iterator[int]) -> types.IcebergType:
    if kind.startswith("array<"):
        return types.ListType(next(ids), _type(kind[6:-1], ids), element_required=False)
    if kind.startswith("map<"):
        text = types.StringType()
        return types.MapType(next(ids), text, next(ids), text, value_required=False)
    if kind.startswith("decimal("):
        return types.DecimalType(*map(int, kind[8:-1].split(",")))
    return _PRIMITIVES[kind]
