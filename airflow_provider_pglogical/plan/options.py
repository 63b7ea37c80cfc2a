"""What the declarations come to for one table in one sink."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from operator import attrgetter
from typing import Any, TypeVar, cast

from psycopg import postgres

from airflow_provider_pglogical.config import spelling
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import COLUMN_OPTIONS, HASH, Selection, Table
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.config.validation import require
from airflow_provider_pglogical.log import hashing
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.log.layout import Field, Layout, Place, lake_type
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.protocol import oids

F = TypeVar("F", bound=Callable[..., Any])
# SQL's names for types that the catalog knows by others.
_ALIASES = {"decimal": "numeric", "int": "int4", "float": "float8", "char": "bpchar"}


def _all_but(kind: type, *names: str) -> Callable[[object], object]:
    return attrgetter(*(each.name for each in fields(kind) if each.name not in names))


# What a layout may depend on, apart from whose table it is.
_SHAPING = _all_but(Definition, "name", "oid", "columns", "leaves", "key_version", "key_objects")
_SHAPING_COLUMN = _all_but(Column, "version", "type_versions")


def _remembered(function: F) -> F:
    """Keep each table's last result, since a job asks again for every table in every round."""

    @functools.wraps(function)
    def remembering(sink: Sink, selection: Selection, definition: Definition, *more: Any) -> Any:
        place, given = (function, sink.name, definition.name), (sink, definition, more)
        if (last := selection.memo.get(place)) is None or last[0] != given:
            last = selection.memo[place] = given, function(sink, selection, definition, *more)
        return last[1]

    return cast(F, remembering)


def target_of(sink: Sink, selection: Selection, name: TableName) -> tuple[TableName, bool]:
    """A table's name in a sink, before its mode has added to that, and whether it is merged."""
    entry = sink.naming(selection, name)
    target = entry.target(name) if entry else name
    if sink.namespace:
        target = target._replace(schema=TableName.parse(f"{sink.namespace}.t").schema)
    return target, bool(entry and entry.merge_into)


@_remembered
def options_of(sink: Sink, selection: Selection, definition: Definition) -> Table:
    """One entry that names this table, and has all that the pipeline and the sink say of it."""
    name, ancestors = TableName.parse(definition.name), definition.ancestors
    shared = selection.options_of(definition.name, ancestors)
    own = sink.picked.options(name, ancestors)
    own = own if own and sink.has_own_options(own) else None
    entries = [*selection.entries(name, ancestors), *sink.picked.entries(name, ancestors)]
    lists = {
        option: list(dict.fromkeys(column for e in entries for column in getattr(e, option)))
        for option in COLUMN_OPTIONS
    }
    # The log may have hashes that no entry asks for any more, until its next capture.
    lists[HASH] += [c.name for c in definition.mirrored if c.hashed and c.name not in lists[HASH]]
    target, merges = target_of(sink, selection, name)
    types = {
        **_mapped_types(selection, definition),
        **shared.column_types,
        **(own.column_types if own else {}),
    }
    withheld = {*lists["hash_columns"], *lists["exclude_columns"]}
    if merges:  # a migration may not have reached this member
        withheld |= types.keys() - {column.name for column in definition.mirrored}
    return Table(
        definition.name,
        rename_to=None if merges else str(target),
        merge_into=str(target) if merges else None,
        column_types={column: kind for column, kind in types.items() if column not in withheld},
        partition_by=(own or shared).partition_by,
        properties={**shared.properties, **(own.properties if own else {})},
        exclude_columns=lists["exclude_columns"],
        hash_columns=lists["hash_columns"],
        untracked_columns=lists["untracked_columns"],
    )


@_remembered
def layout_of(
    sink: Sink, selection: Selection, definition: Definition, hash_key: str | None = None
) -> Layout:
    """How a table is to look in a sink. Raises if its options do not fit it.

    Tenants are mostly alike, so that is worked out once for all members that are.
    """
    name = TableName.parse(definition.name)
    if not ((entry := sink.naming(selection, name)) and entry.merge_into):
        return _layout(sink, selection, definition, hash_key)
    entries = (each.entries(name, definition.ancestors) for each in (selection, sink.picked))
    columns = list(map(_SHAPING_COLUMN, definition.columns))
    names = [[entry.name for entry in each] for each in entries]
    shape = sink.name, name.table, hash_key, repr((names, _SHAPING(definition), columns))
    if (known := selection.memo.get(shape)) is None or known[0] != sink:
        known = selection.memo[shape] = sink, _layout(sink, selection, definition, hash_key)
    layout: Layout = known[1]
    relation = definition.relation if layout.relation else 0
    return replace(layout, target=str(Place(layout.table, name.schema)), relation=relation)


def _layout(
    sink: Sink, selection: Selection, definition: Definition, hash_key: str | None
) -> Layout:
    options, mode = options_of(sink, selection, definition), mode_of(sink)
    sink.require_options(options)
    _require_columns(sink, selection, definition, options)
    attnums = {column.name: column.attnum for column in definition.mirrored}
    hashed = {attnums[name] for name in options.hash_columns if name in attnums}
    seen = [
        _as_digest(column) if column.attnum in hashed else column
        for column in definition.mirrored
        if column.name not in options.exclude_columns
    ]
    layout = mode.layout(sink, replace(definition, columns=tuple(seen)), options)
    entries = sink.picked.entries(TableName.parse(definition.name), definition.ancestors)
    withheld = [*options.hash_columns, *(name for e in entries for name in e.exclude_columns)]
    layout = replace(
        layout,
        relation=definition.relation if withheld else layout.relation,
        hash_key_id=(hashing.key_id(hash_key) or definition.hash_key_id) if hashed else "",
        withheld={name: attnums.get(name, 0) for name in withheld},
    )
    if not mode.has_source_columns:
        return layout

    def converted(field: Field) -> Field:
        rounds = selection.round_decimals and sink.typed and "decimal" in field.type
        # Rounding could make two keys one.
        rounded = rounds and not field.natural and field.attnum not in definition.key
        return replace(field, hashed=field.attnum in hashed, rounded=rounded)

    names = {field.attnum: field.name for field in layout.fields}
    comments = {"": definition.comment} | {names[c.attnum]: c.comment for c in seen}
    return replace(
        layout,
        fields=tuple(map(converted, layout.fields)),
        comments={
            name: sink.fitted_comment(comment, of_column=bool(name))
            for name, comment in comments.items()
            if comment
        },
    )


def mapped_as(type_names: Iterable[str], column: Column) -> str | None:
    """The key of `type_map` that applies to a column: its own type's, or else its base type's."""
    own_name, own_modifier = _type_parts(column.type_sql.removesuffix("[]"))

    def closeness(text: str) -> int:
        name, modifier = _type_parts(text)
        known = postgres.types.get(name)
        if modifier == own_modifier and (name == own_name or own_name.endswith(f".{name}")):
            return 2
        # A numeric that states its digits has an exact decimal already.
        exact = "decimal" in lake_type(column)
        return int(bool(known and known.oid == column.base_oid and not modifier and not exact))

    return max(filter(closeness, type_names), key=closeness, default=None)


@functools.lru_cache(maxsize=1024)
def _type_parts(text: str) -> tuple[str, str]:
    """A type's usual name, and its modifier, which may stand inside: `time(3) with time zone`."""
    before, _, rest = spelling.tidy(text).partition("(")
    modifier, _, after = rest.partition(")")
    known = postgres.types.get(_ALIASES.get(before + after, before + after))
    name = known.regtype if known else before + after
    return name, modifier.removesuffix(",0") if name == "numeric" else modifier


def _mapped_types(selection: Selection, definition: Definition) -> dict[str, str]:
    return {
        column.name: ("array<{}>" if column.is_array else "{}").format(selection.type_map[key])
        for column in definition.mirrored
        if selection.type_map and (key := mapped_as(selection.type_map, column))
    }


def _as_digest(column: Column) -> Column:
    text = oids.TEXT
    return replace(column, type_oid=text, type_sql="text", base_oid=text, typmod=-1, is_array=False)


def _require_columns(
    sink: Sink, selection: Selection, definition: Definition, options: Table
) -> None:
    """A pattern's names are those of many tables, so any one of them may lack some."""
    name, ancestors = TableName.parse(definition.name), definition.ancestors
    names = [column.name for column in definition.mirrored]
    # Capture sees to the columns that the pipeline protects.
    entries = selection.entries(name, ancestors)
    shared = (replace(entry, exclude_columns=(), hash_columns=()) for entry in entries)
    for entry in (*shared, *sink.picked.entries(name, ancestors)):
        for option in () if entry.is_pattern else COLUMN_OPTIONS:
            for column in getattr(entry, option):
                require(
                    column in names or column in definition.excluded,
                    f"{option} names {column!r}, but it has {names}. Correct its Table(...).",
                )
    for column in (definition.by_attnum[attnum].name for attnum in definition.key):
        for option in ("exclude_columns", "untracked_columns"):
            require(
                column not in getattr(options, option),
                f"{option} names {column!r}, which is part of its key. Correct its Table(...).",
            )
    require(
        not set(names) <= set(options.exclude_columns) or not names,
        f"Sink {sink.name} excludes all its columns. Leave the table out of its tables instead.",
    )
