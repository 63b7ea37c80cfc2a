"""Pick out the rows that have one of a subject's values or keys."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel.values import lake_types, printing
from airflow_provider_pglogical.log import erasures, hashing
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.log.erasures import Moment, Sought, Subject
from airflow_provider_pglogical.protocol import arrays, oids
from airflow_provider_pglogical.protocol.arrays import Ints, Mask
from airflow_provider_pglogical.protocol.messages import DELETE, INSERT

# A column's text in some rows, hashed if it is `Sought.hashed`. None if they lack the column.
Texts = Callable[[Sought], pa.Array | None]
# A change gives a row its key, leaves it that key, or takes it away. A sink's first version is the
# row as the transaction of its start left it, and a state is a row that has been there some time.
TraceKind = Literal["start", "version", "end", "first version", "state"]

_SEPARATOR, _NULL = "\0", "\0\1\0"  # PostgreSQL's text has no NUL
_TEXT = pa.large_string()


@dataclass(frozen=True, slots=True)
class Trace:
    """One stored row or change that has one of a subject's values or keys."""

    at: Moment | None  # None if no reader sees it
    kind: TraceKind
    key: str | None  # None if it lacks a column of the key
    value: str | None  # the subject's value that it has, if any
    other: str | None = None  # in a change of key: the key on the other side

    @property
    def matches(self) -> bool:
        return self.value is not None


Traces = Iterator[tuple[int, Trace]]  # each with the index of its row


class _Side(NamedTuple):
    """Rows, or the old or the new sides of changes."""

    keys: pa.Array
    values: pa.Array  # NULL but for the subject's
    hits: Mask


@dataclass(frozen=True)
class Sieve:
    """Looks for one subject. It can be pickled."""

    subject: Subject
    hash_key: str | None = field(repr=False)
    renewed: Collection[str | None] = ()  # the keys of rows that were inserted after its end

    def rows(
        self, texts: Texts, size: int, place: Callable[[int], tuple[Moment | None, TraceKind]]
    ) -> Traces:
        side = self._side(texts, size)
        for row in np.flatnonzero(side.hits).tolist():
            yield row, Trace(*place(row), side.keys[row].as_py(), side.values[row].as_py())

    def changes(
        self, operations: Ints, old: Texts, new: Texts, moment: Callable[[int], Moment | None]
    ) -> Traces:
        """A change of key leaves two traces, the old key's first."""
        had, has = operations != INSERT, operations != DELETE
        before, after = (self._side(texts, len(operations)) for texts in (old, new))
        for row in np.flatnonzero((before.hits & had) | (after.hits & has)).tolist():
            trace = partial(Trace, moment(row))
            was, matched = before.keys[row].as_py(), before.values[row].as_py()
            now, matches = after.keys[row].as_py(), after.values[row].as_py()
            if not had[row]:
                yield row, trace("start", now, matches)
            elif not has[row]:
                yield row, trace("end", was, matched)
            elif was in (None, now) or now is None:
                yield row, trace("version", now, matched if matches is None else matches)
            else:
                yield row, trace("end", was, matched, now)
                yield row, trace("start", now, matches, was)

    def erases(self, trace: Trace) -> bool:
        lives = self.subject.lives
        if trace.at is None:
            return trace.matches or trace.key in lives
        if (at := moment_of(trace, self.subject)) is None:
            return False
        if trace.key is None:
            return trace.matches
        if at != trace.at and trace.key in self.renewed:
            return False
        return any(since <= at < until for since, until in lives.get(trace.key, ()))

    def in_form(self, texts: pa.Array, sought: Sought, *, is_hashed: bool = False) -> pa.Array:
        """Stored text as `Texts` gives it."""
        texts = texts.cast(pa.large_binary())
        return hashing.digests(texts, self.hash_key) if sought.hashed and not is_hashed else texts

    @cached_property
    def firsts(self) -> list[str] | None:
        """What the rows can have in their first key column, if that is known to the letter."""
        subject, first = self.subject, self.subject.key[0]
        if subject.salt or first.hashed or has_spellings(first.column):
            return None
        if subject.values and subject.column != first:
            return None
        return sorted({*subject.values, *first_texts(subject)})

    @cached_property
    def first_integers(self) -> list[int]:
        return sorted(int(each) for each in self.firsts or () if each.removeprefix("-").isdecimal())

    def _side(self, texts: Texts, size: int) -> _Side:
        subject, values = self.subject, pa.nulls(size)
        if subject.values:
            values = self._disguised(self._normal(texts, subject.column, size))
            values = pc.if_else(pc.is_in(values, self._values), values, None)
        parts = [self._normal(texts, each, size) for each in subject.key]
        parts = parts if subject.keyed else [part.fill_null(_NULL) for part in parts]
        keys = self._disguised(pc.binary_join_element_wise(*parts, pa.scalar(_SEPARATOR, _TEXT)))
        return _Side(
            keys, values, arrays.mask(pc.or_(values.is_valid(), pc.is_in(keys, self._keys)))
        )

    def _normal(self, texts: Texts, sought: Sought, size: int) -> pa.Array:
        if (found := texts(sought)) is None:  # they are older than the column
            missing = pa.repeat(pa.scalar(sought.column.missing, pa.large_binary()), size)
            found = self.in_form(missing, sought, is_hashed=sought.column.hashed)
        return normal(found, sought.column)

    def _disguised(self, texts: pa.Array) -> pa.Array:
        if not self.subject.salt:
            return texts
        return printing.each(texts, lambda e: self.subject.digest(e, self.hash_key)).cast(_TEXT)

    @cached_property
    def _values(self) -> pa.Array:
        return pa.array(self.subject.values, _TEXT)

    @cached_property
    def _keys(self) -> pa.Array:
        return pa.array(list(self.subject.lives), _TEXT)


def moment_of(trace: Trace, subject: Subject) -> Moment | None:
    """When a trace's row was there, if that was before the subject's end."""
    last = erasures.before(subject.end)
    if trace.at is None or trace.at <= last:
        return trace.at
    return last if trace.kind == "state" and subject.is_current else None


def first_texts(subject: Subject) -> set[str]:
    """What a subject's keys have in their first column. NULL is empty."""
    return {key.partition(_SEPARATOR)[0] for key in subject.lives}


def has_spellings(column: Column) -> bool:
    """Whether equal values of a column may be printed differently."""
    return column.base_oid == oids.NUMERIC or column.type_sql.endswith("citext")


def normal(texts: pa.Array, column: Column) -> pa.Array:
    """One spelling for equal values, such as 1.5 and 1.50."""
    strings = lake_types.readable(texts).cast(_TEXT)
    if column.base_oid == oids.NUMERIC:
        return pc.replace_substring_regex(strings, r"\.0*$|(\.\d*[1-9])0+$", r"\1")
    return pc.utf8_lower(strings) if has_spellings(column) else strings
