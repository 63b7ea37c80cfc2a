"""Jobs run in the tests' own Spark session, which spares each a JVM's start."""

from airflow_provider_pglogical import IcebergSink
from airflow_provider_pglogical.config.sinks.iceberg import POSTGRES_JDBC
from dev.services import conf_for
from dev.spark import InProcess, local_session

__all__ = ["InProcess", "start_session"]


def start_session(folder):
    conf = conf_for(IcebergSink(warehouse="s3://lake", catalog={"type": "glue"}))
    conf["spark.jars.packages"] += f",{POSTGRES_JDBC}"
    return local_session(folder, conf)
