"""The settings that jobs rely on. They are set at run time, so any launcher's session will do."""

import logging

from pyspark.sql import SparkSession

from airflow_provider_pglogical.spark.tasks import SLICES_PER_BATCH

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
    "spark.sql.execution.arrow.maxRecordsPerBatch": str(SLICES_PER_BATCH),
}
_ESCAPED_LITERALS = "spark.sql.parser.escapedStringLiterals"  # deprecated, so setting it warns


def configured(spark: SparkSession) -> SparkSession:
    # PySpark would print a stack trace for each table that is looked for and not found.
    logging.getLogger("SQLQueryContextLogger").disabled = True
    for key, value in _REQUIRED.items():
        spark.conf.set(key, value)
    if spark.conf.get(_ESCAPED_LITERALS, "false") != "false":
        spark.conf.set(_ESCAPED_LITERALS, "false")
    return spark
