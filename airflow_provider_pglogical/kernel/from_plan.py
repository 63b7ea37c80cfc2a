"""The work that carries out a plan."""

from collections.abc import Iterable
from dataclasses import replace

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.kernel.changelog import Changelog
from airflow_provider_pglogical.kernel.clock import microseconds
from airflow_provider_pglogical.kernel.decoder import Decoder, slices
from airflow_provider_pglogical.kernel.erasure.stored import Erase
from airflow_provider_pglogical.kernel.folds import Fold, LastRows, Versions
from airflow_provider_pglogical.kernel.inputs import Inputs, Role, Stream
from airflow_provider_pglogical.kernel.merge import Merge
from airflow_provider_pglogical.kernel.output import Output
from airflow_provider_pglogical.kernel.redaction import Redaction
from airflow_provider_pglogical.kernel.row_by_row import Append, Convert, Redact
from airflow_provider_pglogical.kernel.stored import StoredInput
from airflow_provider_pglogical.kernel.work import Work
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.log.replay import Replay
from airflow_provider_pglogical.log.table_log import Span
from airflow_provider_pglogical.log.times import time_at
from airflow_provider_pglogical.plan.plan import Action, Plan, Removal


def work_of(plan: Plan, options: Table, hash_key: str | None) -> Work:
    layout, rewrites = plan.watermark.layout, plan.stored_layout is not None
    match plan.action:
        case Action.APPEND:
            changelog = Changelog.of(plan, options, hash_key)
            return Append(changelog, plan.span.chunks, replace=plan.previous is None)
        case Action.ERASE | Action.DROP_VERSIONS:
            return Erase.of(plan, hash_key)
        case Action.REDACT:
            return Redact(Redaction.of(plan, options, hash_key), layout)
        case Action.CONVERT:
            return Convert(decoder_of(plan, hash_key), layout, _synced_at(plan), rewrites)
    return _merge(plan, options, decoder_of(plan, hash_key))


def load_of(decoder: Decoder, replays: Iterable[Replay]) -> Work:
    """Edits that add the rows which these replays leave."""
    layout = decoder.layout
    streams = [Stream(Role.CHANGES, ()), *(Stream.of(Role.ARRIVING, each) for each in replays)]
    identity = layout.key or sorted(layout.attnums)
    inputs = Inputs(decoder, streams, identity, [Removal("missing", 0)])
    return Merge(inputs, LastRows(), Output(layout), replace=True)


def decoder_of(plan: Plan, hash_key: str | None) -> Decoder:
    table_log, layout = plan.table_log, plan.watermark.layout
    outlives_bases = cdc_columns.OPERATION in layout.attnums
    return Decoder(
        table_log.log.store,
        _with_every_field(plan) if outlives_bases else table_log.definition,
        replace(layout, key=layout.source_key),
        hash_key,
        skips_null_keys=outlives_bases,
        casts_old_types=plan.incomplete,
    )


def _merge(plan: Plan, options: Table, decoder: Decoder) -> Merge:
    layout, base = plan.watermark.layout, plan.table_log.base
    if plan.span.truncations and not any(each.operation == "truncate" for each in plan.removals):
        assert base  # of a plain mirror, whose rows are then those of the changes that follow
        arriving, end = (Replay(base, plan.span), *plan.arriving), plan.span.end
        removals, nothing = (Removal("missing", end.lsn - 1),), Span(end, end)
        plan = replace(plan, action=Action.LOAD, span=nothing, removals=removals, arriving=arriving)
    changes, repairs = slices(replace(plan.span, truncations=())), plan.action is Action.REPAIR
    streams = [
        Stream(Role.CHANGES, () if repairs else changes),
        *(Stream.of(Role.ARRIVING, each) for each in plan.arriving),
        *(Stream.of(Role.LEAVING, e, n) for n, r in enumerate(plan.removals) for e in r.members),
        *[Stream(Role.NAMED, changes, 0)] * repairs,
    ]
    present = {column.attnum for column in plan.table_log.definition.mirrored}
    fields = [field.attnum for field in layout.source_fields]
    inputs = Inputs(
        decoder,
        streams,
        layout.source_key or [attnum for attnum in fields if attnum in present] or fields,
        [each._replace(members=()) for each in plan.removals],
        plan.pairing,
        incomplete=plan.incomplete,
        doubts=plan.doubts,
        names_later_changes=bool(base and plan.span.start >= base.position),
    )
    loads, has_events, stored = plan.action is Action.LOAD, bool(changes or plan.removals), None
    if plan.stored_layout:
        stored = StoredInput(inputs, plan.stored_layout, True, _new_cdc_values(plan, decoder))
    elif plan.previous and has_events and not loads:
        stored = StoredInput(inputs, plan.previous.layout)
    reads_values = bool(stored) and has_events and _depends_on_stored_values(plan)
    return Merge(
        inputs,
        _fold(plan, options, reads_values=reads_values),
        Output(layout, _synced_at(plan)),
        stored,
        replace=loads or plan.stored_layout is not None,
        reads_values=reads_values,
        latest=plan.watermark.latest,
    )


def _depends_on_stored_values(plan: Plan) -> bool:
    """Whether rows are written with values of the stored ones, or only if they differ from them."""
    layout = plan.watermark.layout
    if layout.mode == "metadata" and layout.key:
        return bool(plan.removals or plan.incomplete or plan.stored_layout)
    is_reconciled = plan.action is Action.MERGE and plan.reason and not plan.stored_layout
    return layout.mode != "mirror" or bool(is_reconciled)


def _fold(plan: Plan, options: Table, *, reads_values: bool) -> Fold:
    layout = plan.watermark.layout
    fields = [field.attnum for field in layout.source_fields]
    if layout.mode != "history":
        return LastRows(layout.mode == "soft", fields) if reads_values else LastRows()
    names = {column.attnum: column.name for column in plan.table_log.definition.mirrored}
    untracked = [n for n in fields if names.get(n) in options.untracked_columns]
    tracked = [n for n in fields if n in names and n not in untracked]
    return Versions(tracked, [n for n in fields if n not in names], untracked)


def _synced_at(plan: Plan) -> int | None:
    return microseconds(plan.watermark.latest) if plan.watermark.latest else None


def _new_cdc_values(plan: Plan, decoder: Decoder) -> dict[int, object]:
    """What the stored rows of a table that is written again get in their `_cdc_*` columns."""
    new, old = plan.watermark.layout, plan.stored_layout
    assert old
    added = new.attnums - old.attnums
    values: dict[int, object] = {cdc_columns.DELETED: False} if cdc_columns.DELETED in added else {}
    if cdc_columns.OPERATION in added:  # archived rows, which count as a snapshot
        time = time_at(plan.table_log, plan.span.start)
        values[cdc_columns.OPERATION], values[cdc_columns.TIME] = "snapshot", microseconds(time)
        values[cdc_columns.LSN] = int(plan.span.start.lsn) - 1
    defaults = (c.missing for c in decoder.definition.columns if c.attnum in added)
    is_filled = cdc_columns.OPERATION in added or any(each is not None for each in defaults)
    if is_filled or new.converted_from(old):
        values[cdc_columns.SYNCED_AT] = _synced_at(plan)
    return values


def _with_every_field(plan: Plan) -> Definition:
    """The layout's source table, with the columns that it has dropped. It may be gone itself."""
    layout, present = plan.watermark.layout, plan.table_log.definition
    known = [*(logged.definition for logged in plan.span.chunks), present]
    latest = next((each for each in reversed(known) if each.relation == layout.relation), present)
    columns = (
        latest.by_attnum.get(f.attnum)
        or Column(f.attnum, f.name, f.base_oid, "", f.base_oid, -1, currency=f.currency)
        for f in layout.source_fields
    )
    return replace(latest, columns=tuple(columns), key=layout.source_key)
