"""A sink's catalog in the job's Spark session."""

from typing import Any, cast

from pyspark.sql import SparkSession

from airflow_provider_pglogical.config.sinks.iceberg import IcebergSink
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.sinks.iceberg import jars
from airflow_provider_pglogical.sinks.iceberg.sql.text import quoted


def of(tasks: Tasks) -> SparkSession:
    """A job's tasks are Spark's."""
    return cast(SparkSession, cast(Any, tasks).session)


def own_setting(spark: SparkSession, sink: IcebergSink) -> str | None:
    """A key of Spark's configuration that belongs to the catalog, if it has any."""
    keys = (row.key for row in spark.sql("SET").collect())
    return next((key for key in keys if key.startswith(f"{_prefix(sink)}.")), None)


def add_catalog(
    spark: SparkSession, sink: IcebergSink, secrets: dict[str, str], reason: str
) -> list[str]:
    """Return the keys that stay set. `reason` is why the sink needs the SQL writer."""
    if spark.conf.get(jars.WITHHELD, None):
        raise jars.JarsNeeded
    prefix = _prefix(sink)
    spark.conf.set(prefix, "org.apache.iceberg.spark.SparkCatalog")
    if sink.clouds:
        secrets = {"io-impl": "org.apache.iceberg.io.ResolvingFileIO"} | secrets
    settings = secrets | sink.properties | {"cache-enabled": "false"}
    for key, value in settings.items():
        spark.conf.set(f"{prefix}.{key}", value)
    # Spark writes a session's settings to its event log unredacted, with every job. A catalog
    # reads its own only once, so load it now and take them away.
    try:
        for catalog in (sink.catalog_name, spark.catalog.currentCatalog()):
            spark.sql(f"SET CATALOG {quoted(catalog)}")
    except Exception as error:
        if "Cannot find catalog plugin class" not in str(error):
            raise
        minor = ".".join(spark.version.split(".")[:2])
        raise ConfigurationError(sink.lacks_jar(reason, minor)) from None
    finally:
        for key in secrets:
            spark.conf.unset(f"{prefix}.{key}")
    return [f"{prefix}.{key}" for key in settings.keys() - secrets.keys()]


def _prefix(sink: IcebergSink) -> str:
    return f"spark.sql.catalog.{sink.catalog_name}"
