"""Remove a column's clear values from a sink's table, once that column is hashed or excluded.

Each watermark lists the columns whose clear values the table has ever been given. When one of them
becomes protected, two steps come before all others:

1. All rows are written again: by the mode's own next step, or in a changelog by `REDACT`.
2. In a lake, `DROP_VERSIONS` deletes every earlier version of the table, as after an erasure.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import UNKNOWN, ClearColumn, Watermark
from airflow_provider_pglogical.plan.job_specs import ApplyJob
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.plan.options import options_of
from airflow_provider_pglogical.plan.plan import Action, Goal, Plan, TableState, in_place


def next_step(job: ApplyJob, state: TableState, goal: Goal) -> Plan | None:
    """The mode's next step, unless clear values have to go first."""
    mode, mark, definition = mode_of(job.sink), state.watermark, state.table_log.definition
    options = options_of(job.sink, job.selection, definition)
    held = [*_held(mark, definition), *_unlisted(mark, definition, options)] if mark else []
    former = state.former_columns - {column.name for column in held}
    held += (ClearColumn(name, 0, 0, UNKNOWN) for name in sorted(former))
    exposed = [column for column in held if protection(column, definition, options)]
    names = ", ".join(sorted({repr(column.name) for column in exposed}))
    reason = f"it has clear values of what is now hashed or excluded: {names}"
    if not (mark and exposed):
        plan = mode.next_step(state, goal)
    elif mode.has_source_columns:
        plan = mode.next_step(_without(exposed, state, mark), replace(goal, reload=reason))
    else:
        plan = in_place(Action.REDACT, state.table_log, mark, layout=state.layout)
    if plan is None:
        return None
    is_whole = _writes_all_rows(plan)
    kept = [column for column in held if not (is_whole and column in exposed)]
    cleared = _cleared_names(mark, definition) if mark else None
    if cleared is not None and plan.action is Action.REDACT:
        cleared = tuple(sorted({*cleared, *options.protections}))
    watermark = replace(
        plan.watermark,
        cleared_names=cleared,
        clear_columns=tuple(kept if plan.action is Action.REDACT else _after(plan, kept, options)),
        is_erasing=is_whole and bool(exposed) and state.layout.typed,
        has_old_files=bool(mark and mark.has_old_files and not is_whole),
    )
    return replace(plan, watermark=watermark)


def protection(column: ClearColumn, definition: Definition, options: Table) -> str | None:
    """Either "exclude", "hash" or None. A column goes by its present name, if it has one."""
    name = column.name
    if column.relation == definition.relation:
        if column.attnum in definition.excluded.values():
            return "exclude"
        name = present.name if (present := definition.by_attnum.get(column.attnum)) else name
    if name in options.exclude_columns:
        return "exclude"
    return "hash" if name in options.hash_columns else None


def lacks_former_columns(mark: Watermark) -> bool:
    """Whether only the sink can tell which columns the table had before its present ones."""
    return mark.clear_columns is None and mode_of(mark.layout).has_source_columns


def held_by(plan: Plan, options: Table) -> Sequence[ClearColumn]:
    """The columns that the table has in clear before this plan."""
    mark, definition = plan.previous, plan.table_log.definition
    return [*_held(mark, definition), *_unlisted(mark, definition, options)] if mark else ()


def _cleared_names(mark: Watermark, definition: Definition) -> tuple[str, ...] | None:
    has_dropped = definition.last_attnum > len(definition.columns)
    begins = mark.clear_columns is None and mark.layout.changelog and has_dropped
    return () if begins else mark.cleared_names


def _unlisted(mark: Watermark, definition: Definition, options: Table) -> list[ClearColumn]:
    """The protected names that a column which was dropped before format 3 may have had."""
    if (cleared := _cleared_names(mark, definition)) is None:
        return []
    names = options.protections.keys() - {*cleared, *(e.name for e in _held(mark, definition))}
    return [ClearColumn(name, 0, 0, UNKNOWN) for name in sorted(names)]


def _held(mark: Watermark, definition: Definition) -> Sequence[ClearColumn]:
    """A table's clear columns. Formats 1 and 2 kept no list, so theirs are inferred."""
    if mark.clear_columns is not None:
        return mark.clear_columns
    if mode_of(mark.layout).has_source_columns:
        attnums = {f.name: f.attnum for f in mark.layout.source_fields if not f.hashed}
    else:
        attnums = {column.name: column.attnum for column in definition.columns}
        attnums |= {name: attnum for name, attnum in definition.excluded.items() if attnum}
    relation = mark.layout.relation or definition.relation
    return [ClearColumn(name, relation, attnum, UNKNOWN) for name, attnum in attnums.items()]


def _after(plan: Plan, held: Sequence[ClearColumn], options: Table) -> Iterator[ClearColumn]:
    """The clear columns after a plan: those that it writes, and the others with their `until`."""
    latest, previous = plan.table_log.definition, plan.previous
    start = previous.position if previous else plan.table_log.floor.end
    if previous and previous.log_id != plan.watermark.log_id:  # whose positions mean nothing now
        start, held = UNKNOWN, [replace(column, since=UNKNOWN, until=None) for column in held]
    definitions = {id(each.definition): each.definition for each in plan.span.chunks}
    written = {
        (column.name, definition.relation, column.attnum)
        for definition in (*definitions.values(), latest)
        for column in definition.mirrored
    }
    known = set()
    if not plan.watermark.layout.changelog:  # of an earlier table, only the names count
        earlier = {column.name: column for column in held if column.relation != latest.relation}
        held = [*earlier.values(), *(e for e in held if e.relation == latest.relation)]
    for column in held:
        identity = (column.name, column.relation, column.attnum)
        if column.until is None and identity not in written:
            column = replace(column, until=plan.watermark.position)
        elif column.until is None:
            known.add(identity)
        yield column
    new = (ClearColumn(*identity, since=start) for identity in sorted(written - known))
    yield from (column for column in new if not protection(column, latest, options))


def _writes_all_rows(plan: Plan) -> bool:
    """Whether it writes every row again, in the layout that the table is to have."""
    rewrites = plan.action is Action.MERGE and plan.stored_layout is not None
    return rewrites or plan.action in (Action.LOAD, Action.REDACT)


def _without(exposed: Sequence[ClearColumn], state: TableState, mark: Watermark) -> TableState:
    """Mark these columns as `withheld`, or a history would keep those that the source dropped."""
    attnums = {column.attnum for column in exposed if column.relation == mark.layout.relation}
    names = {field.name: 0 for field in mark.layout.source_fields if field.attnum in attnums}
    names |= {column.name: 0 for column in exposed}
    layout = replace(state.layout, withheld=names | state.layout.withheld)
    return replace(state, layout=layout)
