"""The values of stamps, for a batch of records."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.kernel import lake_types, records
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.protocol.arrays import Ints
from airflow_provider_pglogical.protocol.lsn import LSN

_EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)


@dataclass(frozen=True)
class Stamping:
    """Where stamps come from. Those that are not `fixed` come from each record's own change.

    Times are microseconds since 1970.
    """

    fixed: Mapping[int, object] = field(default_factory=dict)
    # The commits whose times are to be later than they say: their LSNs in order, and those times.
    held: tuple[Ints, Ints] | None = None

    def of_changes(
        self, layout: Layout, operations: pa.Array, lsns: Ints, times: Ints
    ) -> dict[str, pa.Array]:
        if self.held:
            late = np.isin(lsns, self.held[0])
            times = times.copy()
            times[late] = self.held[1][self.held[0].searchsorted(lsns[late])]
        own = {cdc_columns.OPERATION: operations, cdc_columns.TIME: times, cdc_columns.LSN: lsns}
        changing = {n: pa.array(values) for n, values in own.items() if n not in self.fixed}
        return columns(layout, changing) | self.of_rows(layout, len(lsns))

    def of_rows(self, layout: Layout, size: int) -> dict[str, pa.Array]:
        once = columns(layout, {n: pa.array([value]) for n, value in self.fixed.items()})
        return {name: pa.repeat(values[0], size) for name, values in once.items()}


def columns(layout: Layout, values: Mapping[int, pa.Array]) -> dict[str, pa.Array]:
    """Those of these stamps that a layout has, as its records hold them."""
    return {
        records.value(attnum): _stored(attnum, values[attnum], typed=layout.typed)
        for attnum in values.keys() & layout.attnums
    }


def microseconds(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND


def as_time(microseconds: int) -> datetime:
    return _EPOCH + microseconds * _MICROSECOND


def _stored(attnum: int, values: pa.Array, *, typed: bool) -> pa.Array:
    values = values.cast(lake_types.arrow_type(cdc_columns.TYPES[attnum][0]))
    if typed:
        return values
    if attnum != cdc_columns.LSN:
        return values.cast(pa.string())
    distinct = values.dictionary_encode()
    texts = [str(LSN(lsn)) for lsn in distinct.dictionary.to_pylist()]
    return pa.array(texts, pa.string()).take(distinct.indices)
