"""A Spark session in this process, which spares each job a JVM's start."""

from collections.abc import Callable, Mapping
from pathlib import Path

from pyspark.sql import SparkSession

from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.plan.job_specs import Secrets
from airflow_provider_pglogical.spark import job


def local_session(folder: Path, conf: Mapping[str, str]) -> SparkSession:
    own = {
        "spark.driver.memory": "3g",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
    }
    return SparkSession.builder.master("local[2]").config(map={**conf, **own}).getOrCreate()


class InProcess:
    """A launcher that runs jobs in such a session, and counts them."""

    remote = False

    def __init__(self, spark: Callable[[], SparkSession]) -> None:
        self._spark, self.jobs = spark, 0

    def check(self) -> None:
        pass

    def kill(self) -> None:
        pass

    def launch(self, job_uri: str, secrets: Secrets, sink: Sink | None) -> None:
        self.jobs += 1
        job.run(self._spark().newSession(), job_uri, secrets)
