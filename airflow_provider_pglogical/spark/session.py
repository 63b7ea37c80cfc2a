"""The settings that jobs rely on. They are set at run time, so any launcher's session will do."""

import logging

from pyspark.sql import SparkSession

_REQUIRED = {
    "spark.sql.caseSensitive": "true",
    "spark.sql.variable.substitute": "false",  # or ${x} in a name would be replaced
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.timestampType": "TIMESTAMP_LTZ",
    "spark.sql.dataFrameQueryContext.enabled": "false",
    # Spark 3.5's defaults differ from these, or clusters often set others.
    "spark.sql.ansi.enabled": "true",
    "spark.sql.ansi.enforceReservedKeywords": "false",
    "spark.sql.storeAssignmentPolicy": "ANSI",
    "spark.sql.sources.partitionOverwriteMode": "static",  # or a load would keep old partitions
    "spark.sql.parser.quotedRegexColumnNames": "false",
    "spark.sql.files.ignoreCorruptFiles": "false",
    "spark.sql.files.ignoreMissingFiles": "false",
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
    "spark.sql.parquet.int96RebaseModeInWrite": "CORRECTED",
    # Spark takes decoded files for as small as the list of their names, so it must measure first.
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    "spark.sql.adaptive.autoBroadcastJoinThreshold": "16MB",
    # Or 4,096 versions of one row would be held outside Spark's accounting, however large they are.
    "spark.sql.windowExec.buffer.in.memory.threshold": "64",
    "spark.sql.windowExec.buffer.spill.size.threshold": "64m",  # from Spark 4.1 on
    # Or a few cached rows would stay spread over many tasks, and become as many files.
    "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning": "true",
}
_ESCAPED_LITERALS = "spark.sql.parser.escapedStringLiterals"  # deprecated, so setting it warns
_PARTITIONS, _SIZED = "spark.sql.shuffle.partitions", "spark.pglogical.sizedShuffles"


def configure(spark: SparkSession) -> None:
    # PySpark would print a stack trace for each table that is looked for and not found.
    logging.getLogger("SQLQueryContextLogger").disabled = True
    for key, value in _REQUIRED.items():
        spark.conf.set(key, value)
    if spark.conf.get(_ESCAPED_LITERALS, "false") != "false":
        spark.conf.set(_ESCAPED_LITERALS, "false")
    if spark.conf.get(_PARTITIONS) == "200":  # Spark's default, so nobody has chosen
        spark.conf.set(_SIZED, "true")
    size_shuffles(spark, 0)


def size_shuffles(spark: SparkSession, input_bytes: int) -> None:
    if spark.conf.get(_SIZED, "false") == "true":
        spark.conf.set(_PARTITIONS, str(8 + input_bytes // (128 << 20)))
