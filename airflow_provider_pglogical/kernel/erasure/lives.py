"""From the traces of some rows to the keys that those rows had, and when.

A key may have belonged to one row after another, and a row may have had several keys. A row is
erased whole if any of its versions has one of the values.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from airflow_provider_pglogical.kernel.erasure.sieve import Trace, moment_of
from airflow_provider_pglogical.log import erasures
from airflow_provider_pglogical.log.erasures import Life, Moment, Subject

T = TypeVar("T", bound=Hashable)
_FIRST: Moment = (0, 0, 0)


def of(
    subject: Subject, traces: Collection[Trace], at_source: Collection[str]
) -> dict[str, tuple[Life, ...]]:
    """The lives to erase, by key. A key without any only has rows that no reader sees."""
    timed = [
        (at, each.key, each)
        for each in traces
        if each.key is not None and (at := moment_of(each, subject))
    ]
    end = _end(subject)
    found = _with_key(timed, end) if subject.keyed else _without_key(timed, end, at_source)
    matched = (each.key for each in traces if each.key is not None and each.matches)
    lives: dict[str, tuple[Life, ...]] = dict.fromkeys(matched, ())
    for key, life in sorted(found):
        lives[key] = (*lives.get(key, ()), life)
    return lives


def unended(subject: Subject) -> Subject:
    """With only the rows whose end no trace shows, which the source may therefore still have."""
    end = _end(subject)
    lives = {k: own for k, own in subject.lives.items() if own and own[-1][1] == end}
    return replace(subject, lives=lives if subject.is_current else {})


def _end(subject: Subject) -> Moment:
    return _after(erasures.before(subject.end))


def _after(moment: Moment) -> Moment:
    return moment[0], moment[1], moment[2] + 1


def _with_key(traces: Sequence[tuple[Moment, str, Trace]], end: Moment) -> set[tuple[str, Life]]:
    """A key's time is cut wherever a row got it or lost it, and changes of key link the pieces."""
    exact = {(key, at[:2]) for at, key, each in traces if each.kind == "start"}
    cuts: dict[str, set[Moment]] = defaultdict(set)
    for at, key, each in traces:
        if each.kind == "start" or (each.kind == "first version" and (key, at[:2]) not in exact):
            cuts[key].add(at)
        elif each.kind == "end":
            cuts[key].add(_after(at))
    edges = {key: sorted({_FIRST, *own, end}) for key, own in cuts.items()}

    def life(key: str, at: Moment) -> tuple[str, Life]:
        own = edges.get(key, [_FIRST, end])
        following = bisect.bisect_right(own, at)
        return key, (own[following - 1], own[following])

    links = defaultdict(list)
    for at, key, each in traces:
        if each.other is not None:
            links[life(key, at)].append(life(each.other, at))
    return _reachable((life(key, at) for at, key, each in traces if each.matches), links)


def _without_key(
    traces: Sequence[tuple[Moment, str, Trace]], end: Moment, at_source: Collection[str]
) -> set[tuple[str, Life]]:
    """Equal rows cannot be told apart, so an earlier version stays if another row had it too."""
    earlier, later, deleted = defaultdict(list), defaultdict(list), set()
    for _, key, each in traces:
        if each.other is None and each.kind == "end":
            deleted.add(key)
        elif each.other is not None and each.kind == "end":
            later[key].append(each.other)
        elif each.other is not None and each.other not in at_source:
            earlier[key].append(each.other)
    matched = {key for _, key, each in traces if each.matches}
    certain = _reachable(matched, later)
    keys = certain | _reachable(matched, earlier)
    while shared := {k for k in keys - certain if k in deleted or not keys.issuperset(later[k])}:
        keys -= shared
    return {(key, (_FIRST, end)) for key in keys}


def _reachable(starts: Iterable[T], links: Mapping[T, Sequence[T]]) -> set[T]:
    found = set(starts)
    waiting = list(found)
    while waiting:
        new = set(links.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found
