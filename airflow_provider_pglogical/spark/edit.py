"""What a sink is given to write."""

from dataclasses import dataclass, field

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from airflow_provider_pglogical.kernel.memory_fold import MemoryEdit
from airflow_provider_pglogical.kernel.records import COPIES, RecordSchema, start_key, value
from airflow_provider_pglogical.kernel.statistics import ChangeStatistics
from airflow_provider_pglogical.spark import executors


@dataclass(frozen=True)
class Edit:
    """What to do to a table: empty it or remove some rows, and then add some.

    The frames' columns are named by attnum, as `decoding.records` describes: `c<n>` is a value, and
    `r<n>` the text of one that its lake type cannot hold. `record_schema` lists which there are.

    - With `replace`, `add` is the whole table.
    - With a key, `remove` has the key of every row that goes or changes, and `add` one row per key.
    - Without a key, `remove` has whole rows, each with the number of its `copies` that go.
    - Where `record_schema.unchanged` names a column, `add` also has `u<n>`, which is true where the
      server left an unchanged TOAST value out. The writer takes that value from the table's row as
      it was before this edit, whose key is in `o<n>`. If there is no such row, it has diverged.

    A frame is None if it would be empty. Frames are lazy, and may be evaluated more than once.
    """

    record_schema: RecordSchema
    add: DataFrame | None = None
    remove: DataFrame | None = None
    replace: bool = False
    key_bounds: tuple[int, int] | None = None  # of the first key column, if that is an integer
    few: bool = False  # `remove` is small enough to be broadcast
    statistics: ChangeStatistics = field(default_factory=ChangeStatistics)

    @classmethod
    def of(cls, spark: SparkSession, edit: MemoryEdit) -> "Edit":
        """The same edit as DataFrames. Its rows travel with each task, so they must be few."""
        schema, counted = edit.record_schema, edit.statistics
        types = schema.types | {COPIES: "bigint"}
        types |= {start_key(attnum): types[value(attnum)] for attnum in schema.layout.key}

        def frame(rows: pa.Table | None) -> DataFrame | None:
            if rows is None:
                return None
            columns = ", ".join(f"{name} {types[name]}" for name in rows.column_names)
            return executors.produce(spark, [rows], pa.Table.to_batches, columns)

        add, remove = frame(edit.add), frame(edit.remove)
        return cls(
            schema, add, remove, edit.replace, counted.key_bounds, few=True, statistics=counted
        )
