"""Learn from a table's rows how an `ALTER COLUMN ... TYPE` has cast them.

The stream does not tell which time zone the statement ran in. But a row that no change has touched
is a *witness*: the sink has its old value, and the new base its new one. A guess of `values.casts`
is kept if it explains every witness in a sample of the base.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.kernel import events, matching, records
from airflow_provider_pglogical.kernel.conversion import Conversion
from airflow_provider_pglogical.kernel.edit import Reader, StoredRows
from airflow_provider_pglogical.kernel.inputs import TIMELINE, Inputs, Role
from airflow_provider_pglogical.kernel.matching import Hashes
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.kernel.stored import StoredInput, is_final
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.kernel.values import casts
from airflow_provider_pglogical.log import data_files
from airflow_provider_pglogical.log.cdc_columns import DELETED, VALID_TO
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.log.formats import BasePart
from airflow_provider_pglogical.log.layout import Field
from airflow_provider_pglogical.protocol import arrays

_PARTS, _ROWS = 8, 1000  # of the base, in the sample
_MOST_VALUES = 10  # stored ones, of which one must explain a witness

_Witness = tuple[set[bytes], bytes]  # the values that it may have had, and the one that it has


def with_guesses(stored: StoredInput, rows: StoredRows, tasks: Tasks) -> Inputs:
    """The inputs, with a decoder that has the guesses which the table's rows bear out."""
    inputs, decoder = stored.inputs, stored.inputs.decoder
    converted = decoder.layout.converted_from(stored.layout) if stored.rewrites else []
    before, now = {f.attnum: f for f in stored.layout.fields}, decoder.definition.by_attnum
    guessed = [
        (before[f.attnum], f)
        for f in converted
        if not f.hashed and casts.possible_guesses(before[f.attnum].base_oid, now[f.attnum])
    ]
    if not guessed:
        return inputs
    steady = {c.attnum for c in decoder.definition.mirrored if c.type_sql} & before.keys()
    steady -= {field.attnum for field in converted}
    key = set(decoder.layout.key)
    hearing = _Hearing(stored, guessed, sorted(key if key and key <= steady else steady))
    attnums = [*hearing.identity, *(f.attnum for _, f in guessed), VALID_TO, DELETED]
    (guesses,) = tasks.each([rows.scan(stored.lookup(None, attnums))], hearing.guesses)
    return replace(inputs, decoder=replace(decoder, guesses=guesses))


@dataclass(frozen=True)
class _Hearing:
    stored: StoredInput
    fields: Sequence[tuple[Field, Field]]  # each as it was, and as it is
    identity: Sequence[int]  # by which a row of the base is found among the stored ones

    def guesses(self, readers: Sequence[Reader]) -> dict[int, list[str]]:
        new = dict(self._sampled())
        sample = np.array(list(new), np.uint64)
        for hashes in self._touched():
            sample = sample[~np.isin(sample, hashes)]
        old, guesses = self._old_values(readers, sample), {}
        for number, (was, field) in enumerate(self.fields):
            column = self.stored.inputs.decoder.definition.by_attnum[field.attnum]
            witnesses = [
                (values, value)
                for row, values in old[number].items()
                if (value := new[row][number]) and len(values) <= _MOST_VALUES
            ]
            possible = casts.possible_guesses(was.base_oid, column) if witnesses else ()
            for some in (witnesses[:5], witnesses):  # a few rule out most
                possible = [e for e in possible if _explains(e, some, was.base_oid, column)]
            guesses[field.attnum] = list(possible)
        return guesses

    def _sampled(self) -> Iterator[tuple[int, list[bytes | None]]]:
        """Rows from all over the base: the hash of each, and its text in each field."""
        inputs = self.stored.inputs
        arriving = inputs.numbers(Role.ARRIVING)
        parts = [p for n, p in inputs.parts if n in arriving and isinstance(p, BasePart)]
        parts = parts[:: len(parts) // _PARTS + 1]
        for part in parts:
            (columns,) = inputs.decoder.decode(part)
            batch = data_files.read(inputs.decoder.store, part.extent)
            hashes, step = self._hashes(columns), len(batch) * len(parts) // _ROWS + 1
            logged, absent = records.columns_of(batch), pa.nulls(len(batch))
            texts = [logged.get(str(field.attnum), absent) for _, field in self.fields]
            for row in range(0, len(batch), step):
                yield int(hashes[row]), [each[row].as_py() for each in texts]

    def _touched(self) -> Iterator[Hashes]:
        """Without a key to go by, a row that has changed is unlikely to be found at all."""
        inputs = replace(self.stored.inputs, decoded=None)
        if set(self.identity) == set(inputs.decoder.layout.key) != set():
            for part in inputs.streams[TIMELINE].parts:
                yield from map(self._hashes, inputs.read(TIMELINE, part, _ignore, keys_only=True))

    def _old_values(self, readers: Sequence[Reader], sample: Hashes) -> list[dict[int, set[bytes]]]:
        """For each field, those of the stored rows that have each hash."""
        layout, decoder = self.stored.layout, self.stored.inputs.decoder
        found: list[dict[int, set[bytes]]] = [defaultdict(set) for _ in self.fields]
        conversion = Conversion(layout, decoder, ())
        for rows in (rows for reader in readers for rows in reader() if len(rows)):
            columns = records.from_rows(rows, layout)
            hashes = matching.hashes(columns, records.of(self.identity), len(rows), as_key=True)
            wanted = np.isin(hashes, sample) & ~is_final(columns, len(rows), keyed=False)
            chosen = records.from_rows(rows.filter(wanted), layout)
            for own, (was, field) in zip(found, self.fields, strict=True) if wanted.any() else ():
                texts = conversion.as_logged(chosen, int(wanted.sum()), was, field).to_pylist()
                for row, text in zip(hashes[wanted].tolist(), texts, strict=True):
                    if text and len(own[row]) <= _MOST_VALUES:
                        own[row].add(text)
        return found

    def _hashes(self, columns: Columns) -> Hashes:
        size = len(columns[events.ORDINAL])
        return matching.hashes(columns, records.of(self.identity), size, as_key=True)


def _ignore(why: str) -> None:
    """A part that cannot be read is reported later."""


def _explains(guess: str, witnesses: Sequence[_Witness], was: int, column: Column) -> bool:
    old = [value for values, _ in witnesses for value in values]
    cast = casts.cast(arrays.pack(old), was, column, None, [guess]).text.to_pylist()
    results = dict(zip(old, cast, strict=True))
    return all(new in map(results.get, values) for values, new in witnesses)
