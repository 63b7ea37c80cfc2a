"""Put all that happens to each key of a bucket in one order.

The stored row comes first. Then come the changes, with a tombstone wherever a removal takes the
key's row, and last the row that arrives. So a reconciliation is like one transaction that
truncates the table and inserts the log's rows, and a fold leaves only what that changes.
"""

import numpy as np

from airflow_provider_pglogical.kernel import events as ev
from airflow_provider_pglogical.kernel import matching
from airflow_provider_pglogical.kernel.bucket import Bucket
from airflow_provider_pglogical.kernel.clock import Clock
from airflow_provider_pglogical.kernel.events import (
    KEY,
    MOMENT,
    OPERATION,
    ORDINAL,
    REMOVAL,
    ROW,
    STREAM,
    TIME,
    Events,
    Operation,
)
from airflow_provider_pglogical.kernel.inputs import TIMELINE, Inputs, Role

_AFTER_COMMIT = {"truncate": 0, "purge": 1, "missing": 2}


def of(bucket: Bucket, clock: Clock) -> Events:
    """The bucket's events `in_order`. Without a key, each copy of a row is given one."""
    inputs, events = bucket.inputs, bucket.events
    own = events[events[STREAM] == TIMELINE]
    own = own[~bucket.lost[own[ROW]]] if inputs.incomplete else own
    named = events[np.isin(events[STREAM], inputs.numbers(Role.NAMED))]
    arriving = bucket.rows_left(Role.ARRIVING)
    if inputs.numbers(Role.NAMED):
        arriving = arriving[np.isin(arriving[KEY], named[KEY])]
    bucket.require_whole(arriving)
    _assign_removals(inputs, own, np.concatenate([bucket.rows_left(Role.LEAVING), named]))
    if inputs.pairing:  # an append-only table keeps the rows that the source has archived
        awaiting = np.flatnonzero(own[REMOVAL] == len(inputs.removals) - 1)
        own[REMOVAL][awaiting[bucket.paired(own[awaiting], arriving, inputs.pairing) < 0]] = -1
    events = dated(np.concatenate([own, arriving]), inputs, clock)
    events = ev.in_order(events if inputs.keyed else _keyed_by_copy(events))
    ended = _ended(events, _removal_events(inputs, clock))
    return ev.in_order(np.concatenate([events, ended])) if len(ended) else events


def dated(events: Events, inputs: Inputs, clock: Clock) -> Events:
    """With the times that the table is to show. Arriving rows follow the last removal at once."""
    events[TIME] = clock.times(events[MOMENT] // ev.MOMENTS_PER_LSN, events[TIME])
    if (arriving := events[STREAM] != TIMELINE).any():
        last = _removal_events(inputs, clock)[-1]
        place = {MOMENT: last[MOMENT], ORDINAL: 1, TIME: last[TIME], REMOVAL: last[REMOVAL]}
        for name, value in (place | {OPERATION: Operation.SNAPSHOT}).items():
            events[name][arriving] = value
    return events


def with_presumed_rows(events: Events, inputs: Inputs) -> Events:
    """Where the stored rows were not read: one for each key whose first event tells of one."""
    tells = ev.is_tombstone(events)
    if inputs.keyed:
        tells |= (events[OPERATION] == Operation.UPDATE) | inputs.origin_filtered
    places = np.flatnonzero(ev.is_first(events) & ~ev.is_stored(events) & tells)
    presumed = events[places]
    presumed[MOMENT], presumed[OPERATION] = ev.BEFORE_ALL, Operation.STORED
    return np.insert(events, places, presumed)


def _removal_events(inputs: Inputs, clock: Clock) -> Events:
    events, removals = np.zeros(len(inputs.removals), ev.EVENT), inputs.removals
    events[MOMENT] = [r.lsn * ev.MOMENTS_PER_LSN + _AFTER_COMMIT[r.operation] for r in removals]
    events[ORDINAL] = [each.ordinal or 0 for each in removals]
    events[OPERATION] = [Operation[each.operation.upper()] for each in removals]
    events[TIME], events[REMOVAL] = clock.removal_times, np.arange(len(removals))
    return events


def _assign_removals(inputs: Inputs, own: Events, leaving: Events) -> None:
    """Each stored row awaits the first removal that takes all rows, or has it among its own."""
    none = len(inputs.removals)
    whole = next((n for n, each in enumerate(inputs.removals) if each.leaves is None), none)
    stored = np.flatnonzero(ev.is_stored(own) & ~ev.is_tombstone(own))[::-1]
    numbers = np.array([stream.removal for stream in inputs.streams])[leaving[STREAM]]
    order = np.argsort(numbers, kind="stable")
    places = matching.counterparts(own[KEY][stored], leaving[KEY][order])
    first = np.append(numbers[order], none)[places].clip(max=whole)
    own[REMOVAL][stored] = np.where(first < none, first, -1)


def _keyed_by_copy(events: Events) -> Events:
    """Equal rows that await one removal are one stack, and those that arrive are another."""
    rows = matching.combined_ids(events[KEY], events[REMOVAL])
    events[KEY] = 2 * rows + (events[STREAM] != TIMELINE)
    events = ev.in_order(events)
    events[KEY] = matching.combined_ids(events[KEY] // 2, ev.copy_numbers(events))
    return events


def _ended(events: Events, removals: Events) -> Events:
    """A tombstone for each row that no change has replaced by the time of its removal."""
    live = (events[STREAM] == TIMELINE) & ~ev.is_tombstone(events)
    places = np.flatnonzero(live & (events[REMOVAL] >= 0))
    tombstones, following = removals[events[REMOVAL][places]], events.take(places + 1, mode="clip")
    tombstones[ROW], tombstones[KEY] = events[ROW][places], events[KEY][places]
    replaced = (following[MOMENT] < tombstones[MOMENT]) | (
        (following[MOMENT] == tombstones[MOMENT]) & (following[ORDINAL] < tombstones[ORDINAL])
    )
    return np.asarray(tombstones[ev.is_last(events)[places] | ~replaced])
