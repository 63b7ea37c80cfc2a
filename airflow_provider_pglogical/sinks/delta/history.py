"""Read a Delta table's watermark from its history, or from the copy in its properties.

RESTORE brings back rows, but leaves the later commits in the history. Once the history is cleaned,
it leaves no trace at all, so the copy says at which version it was true.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pyspark.errors import AnalysisException
from pyspark.sql import Row, SparkSession

from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.sinks.lake import rollback
from airflow_provider_pglogical.sinks.lake.watermarks import STATE, stamp, unstamp
from airflow_provider_pglogical.spark.sql import condition

PREFIX = "pglogical "
VERSION, _ROWS = "pglogical.version", "pglogical.rows"
_ABSENT = (
    "PATH_NOT_FOUND",
    "DELTA_PATH_DOES_NOT_EXIST",
    "TABLE_OR_VIEW_NOT_FOUND",
    "DELTA_TABLE_ONLY_OPERATION",
)


class State(NamedTuple):
    version: int | None  # None if there is no table
    watermark: Watermark | None


def note(watermark: Watermark) -> str:
    """A commit's user metadata."""
    return PREFIX + stamp(watermark)[STATE]


def copy(spark: SparkSession, name: str, version: int, watermark: Watermark) -> dict[str, str]:
    """The properties that keep the watermark of this version. They go in the next commit."""
    properties = stamp(watermark) | {VERSION: str(version)}
    if mode_of(watermark.layout).only_grows:  # so its size tells its states apart
        properties[_ROWS] = str(spark.sql(f"SELECT * FROM {name} VERSION AS OF {version}").count())
    return properties


def properties(spark: SparkSession, name: str) -> dict[str, str]:
    return {row.key: row.value for row in spark.sql(f"SHOW TBLPROPERTIES {name}").collect()}


def state(spark: SparkSession, name: str) -> State:
    try:
        for limit in ("LIMIT 10", ""):
            history = spark.sql(f"DESCRIBE HISTORY {name} {limit}")
            commits = history.select(
                "version", "userMetadata", "operation", "operationParameters"
            ).collect()
            last = next((each for each in commits if _is_ours(each) or _replaces(each)), None)
            if last and _is_ours(last):
                return State(commits[0].version, _noted(last, name))
    except AnalysisException as error:
        if condition(error) in _ABSENT:
            return State(None, None)
        raise
    return State(commits[0].version, _without_note(spark, name, commits, restored=bool(last)))


def notes(spark: SparkSession, name: str) -> list[Watermark]:
    """The watermarks of all the commits that its history still has."""
    commits = spark.sql(f"DESCRIBE HISTORY {name}").select("userMetadata").collect()
    return [_noted(commit, name) for commit in commits if _is_ours(commit)]


def _without_note(
    spark: SparkSession, name: str, commits: Sequence[Row], *, restored: bool
) -> Watermark | None:
    """`commits` is all that is left of the history, newest first."""
    version, stored = commits[0].version, properties(spark, name)
    noted = [_noted(commit, name) for commit in commits if _is_ours(commit)]
    copied = [unstamp(stored[STATE], name)] if STATE in stored else []
    if not (noted or copied):
        return None
    dated = VERSION in stored
    # Each of our commits took a version, so the version bounds a number that has been lost.
    highest = max(each.commit for each in noted + copied) if noted else version + 1
    if not restored and dated and commits[-1].version <= int(stored[VERSION]) + 2:
        return copied[0]
    rows = spark.sql(f"SELECT * FROM {name} VERSION AS OF {version}")
    if _ROWS in stored and rows.count() == int(stored[_ROWS]):
        return replace(copied[0], commit=highest)
    inferred = rollback.inferred(noted + copied, lambda: rows, went_back=restored or dated)
    return replace(inferred, commit=highest)


def _is_ours(commit: Row) -> bool:
    return bool((commit.userMetadata or "").startswith(PREFIX))


def _noted(commit: Row, name: str) -> Watermark:
    return unstamp(commit.userMetadata.removeprefix(PREFIX), name)


def _replaces(commit: Row) -> bool:
    return replaces(commit.operation, commit.operationParameters)


def replaces(operation: str | None, parameters: Mapping[str, str] | None) -> bool:
    """RESTORE, and the other ways to put an older version's rows in place."""
    operation, mode = operation or "", (parameters or {}).get("mode")
    return operation in ("RESTORE", "CLONE") or "REPLACE TABLE" in operation or mode == "Overwrite"
