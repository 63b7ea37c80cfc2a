"""Pair the rows of two tables that have no key, one to one."""

from collections.abc import Sequence

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from airflow_provider_pglogical.spark.shuffle_fold import fingerprint
from airflow_provider_pglogical.spark.sql import quoted

PAIRED = "_cdc_paired"
_OURS = "_cdc_ours"


def paired(ours: DataFrame, theirs: DataFrame, rounds: Sequence[Sequence[str]]) -> DataFrame:
    """`ours`, with the flag `PAIRED` on each row that has a counterpart in `theirs`.

    Each round pairs those of the rows that are left which are equal in its columns. The first has
    all columns of the others.
    """
    compared = theirs.select(*map(quoted, rounds[0]), F.lit(False).alias(_OURS))
    rows = ours.withColumn(_OURS, F.lit(True)).unionByName(compared, allowMissingColumns=True)
    rows, is_ours = rows.withColumn(PAIRED, F.lit(False)), F.col(_OURS)
    whole_row = F.expr(fingerprint(map(quoted, rounds[0])))
    for names in rounds:
        equal = Window.partitionBy(F.expr(fingerprint(map(quoted, names))), PAIRED)
        place = F.row_number().over(equal.orderBy(F.desc(_OURS), whole_row))
        here, there = (F.count_if(side).over(equal) for side in (is_ours, ~is_ours))
        found = F.when(is_ours, place <= there).otherwise(place - here <= here)
        rows = rows.withColumn(PAIRED, F.col(PAIRED) | found)
    return rows.where(is_ours).drop(_OURS)


def having(ours: DataFrame, theirs: DataFrame, rounds: Sequence[Sequence[str]]) -> DataFrame:
    """Those of our rows that have a counterpart."""
    return paired(ours, theirs, rounds).where(F.col(PAIRED)).drop(PAIRED)


def lacking(ours: DataFrame, theirs: DataFrame, rounds: Sequence[Sequence[str]]) -> DataFrame:
    """Those of our rows that have none."""
    return paired(ours, theirs, rounds).where(~F.col(PAIRED)).drop(PAIRED)
