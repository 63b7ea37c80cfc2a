"""The work that carries out a plan."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.kernel.changelog import Changelog
from airflow_provider_pglogical.kernel.clock import microseconds
from airflow_provider_pglogical.kernel.decoder import ChunkSlice, Decoder, slices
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
from airflow_provider_pglogical.log.table_log import LoggedChunk, Span
from airflow_provider_pglogical.plan.modes import reshaping
from airflow_provider_pglogical.plan.plan import Action, Plan, Removal

_NEVER = datetime.fromtimestamp(0, UTC)  # the time of what a plain mirror does not show


def work_of(plan: Plan, options: Table, hash_key: str | None) -> Work:
    layout, rewrites = plan.watermark.layout, plan.stored_layout is not None
    match plan.action:
        case Action.APPEND:
            changelog = Changelog.of(plan, options, hash_key)
            return Append(changelog, plan.span.chunks, replace=plan.previous is None)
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
    inputs = Inputs(decoder, streams, identity, [Removal("missing", 0, _NEVER)])
    return Merge(inputs, LastRows(), Output(layout), replace=True)


def decoder_of(plan: Plan, hash_key: str | None) -> Decoder:
    table_log, layout = plan.table_log, plan.watermark.layout
    outlives_bases = cdc_columns.OPERATION in layout.attnums
    definition = _with_every_field(plan) if outlives_bases else table_log.definition
    return Decoder(
        table_log.log.store,
        definition,
        replace(layout, key=layout.source_key),
        hash_key,
        skips_null_keys=outlives_bases,
    )


def _merge(plan: Plan, options: Table, decoder: Decoder) -> Merge:
    layout, action, table_log = plan.watermark.layout, plan.action, plan.table_log
    present = {column.attnum for column in table_log.definition.mirrored}
    fields = [field.attnum for field in layout.source_fields]
    identity = layout.source_key or [attnum for attnum in fields if attnum in present] or fields
    loads = action is Action.LOAD or (action is Action.MERGE and bool(plan.span.truncations))
    changes, arriving, named = _changes(plan.span), list(plan.arriving), []
    removals, end = list(plan.removals), plan.watermark.position
    base = table_log.base
    if loads:
        assert base
        arriving.insert(0, Replay(plan.stored or base, plan.span))
        changes = list(_unapplied(plan))
        removals = [Removal("purge", 0, _NEVER, None, frozenset(), plan.leaving)] * bool(
            plan.pairing
        )
        removals.append(Removal("missing", end.lsn - 1, plan.time or _NEVER))
    elif action is Action.REPAIR:
        assert base
        arriving, named, changes = [Replay(base, table_log.span(base.position, end))], changes, []
    if not removals and (arriving or plan.leaving):
        removals = [Removal("missing", end.lsn - 1, _NEVER, None, frozenset(), plan.leaving)]
    streams = [
        Stream(Role.CHANGES, changes),
        *(Stream.of(Role.ARRIVING, each) for each in arriving),
        *(Stream.of(Role.LEAVING, each, n) for n, r in enumerate(removals) for each in r.members),
        *[Stream(Role.NAMED, named, 0)] * (action is Action.REPAIR),
    ]
    inputs = Inputs(
        decoder,
        streams,
        identity,
        [each._replace(members=()) for each in removals],
        plan.pairing,
        incomplete=plan.incomplete or (loads and bool(plan.pairing)),
        names_later_changes=bool(base and plan.span.start >= base.position),
    )
    stored = None
    if plan.stored_layout and not any(span.truncations for span in plan.unapplied):
        stored = StoredInput(inputs, plan.stored_layout, True, _new_cdc_values(plan, decoder))
    elif plan.previous and not loads and (inputs.parts or removals):
        stored = StoredInput(inputs, plan.previous.layout)
    return Merge(
        inputs,
        _fold(plan, options, fields),
        Output(layout, _synced_at(plan)),
        stored,
        replace=loads or plan.stored_layout is not None,
        reads_values=action is Action.TRACK,
        latest=plan.watermark.latest,
    )


def _fold(plan: Plan, options: Table, fields: Sequence[int]) -> Fold:
    attnums = plan.watermark.layout.attnums
    if cdc_columns.VALID_TO not in attnums:
        compared = fields if plan.action is Action.TRACK else None
        return LastRows(cdc_columns.DELETED in attnums and plan.action is Action.TRACK, compared)
    names = {column.attnum: column.name for column in plan.table_log.definition.mirrored}
    untracked = [n for n in fields if names.get(n) in options.untracked_columns]
    tracked = [n for n in fields if n in names and n not in untracked]
    return Versions(tracked, [n for n in fields if n not in names], untracked)


def _changes(span: Span) -> list[ChunkSlice]:
    return slices(replace(span, truncations=()))


def _synced_at(plan: Plan) -> int | None:
    return microseconds(plan.watermark.latest) if plan.watermark.latest else None


def _new_cdc_values(plan: Plan, decoder: Decoder) -> dict[int, object]:
    """What the stored rows of a table that is written again get in their `_cdc_*` columns."""
    new, old = plan.watermark.layout, plan.stored_layout
    assert old
    values: dict[int, object] = {}
    if cdc_columns.DELETED not in old.attnums:
        values[cdc_columns.DELETED] = False
    added = (
        decoder.definition.by_attnum[f.attnum]
        for f in new.source_fields
        if f.attnum not in old.attnums
    )
    changed = reshaping.converted(new, old) or any(each.missing is not None for each in added)
    if plan.time or changed:
        values[cdc_columns.SYNCED_AT] = _synced_at(plan)
    if plan.time:
        values[cdc_columns.OPERATION], values[cdc_columns.TIME] = (
            "snapshot",
            microseconds(plan.time),
        )
        values[cdc_columns.LSN] = int(plan.watermark.position.lsn) - 1
    return values


def _unapplied(plan: Plan) -> Iterator[ChunkSlice]:
    """The inserts that an append-only table lacks, from the last truncation on."""
    first = max((n for n, span in enumerate(plan.unapplied) if span.truncations), default=0)
    for span in plan.unapplied[first:]:
        legible = (each for each in span.chunks if plan.table_log.is_legible(each, span.start))
        chunks = tuple(_renumbered(each, plan.table_log.definition) for each in legible)
        yield from slices(replace(span, chunks=chunks))


def _renumbered(logged: LoggedChunk, present: Definition) -> LoggedChunk:
    """The columns of a table that has since been replaced go by their names."""
    if logged.definition.relation == present.relation:
        return logged
    by_name, unused = {c.name: c.attnum for c in present.columns}, itertools.count(-1, -1)
    names = {column.attnum: column.name for column in logged.definition.columns}
    attnums = (by_name.get(names.get(n, "")) or next(unused) for n in logged.chunk.attnums or ())
    return logged._replace(chunk=replace(logged.chunk, attnums=tuple(attnums)))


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
