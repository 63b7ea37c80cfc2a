"""Arrow lists and maps, made from a matrix that says which entries each row has."""

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.protocol.arrays import Mask


def lists(names: pa.Array, present: Mask) -> pa.Array:
    """Each row's names. `present` has a row for each, and a column for each name."""
    return pa.ListArray.from_arrays(_offsets(present), names.take(present.nonzero()[1]))


def maps(names: pa.Array, columns: list[pa.Array], present: Mask, null: Mask) -> pa.Array:
    """As `lists`, with each name's value from its column."""
    row, column = present.nonzero()
    values = pa.concat_arrays(columns).take(column * len(present) + row)
    keys = names.take(column)
    return pa.MapArray.from_arrays(_offsets(present), keys, values, mask=pa.array(null))


def _offsets(present: Mask) -> pa.Array:
    return pa.array(np.concatenate([[0], present.sum(axis=1).cumsum()]), pa.int32())
