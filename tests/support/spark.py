"""Jobs run in the tests' own Spark session, which spares each a JVM's start."""

import pickle
from functools import cached_property

from pyspark import cloudpickle

from airflow_provider_pglogical import IcebergSink
from airflow_provider_pglogical.config.sinks.iceberg import POSTGRES_JDBC
from airflow_provider_pglogical.kernel import tasks
from airflow_provider_pglogical.spark import job, session
from dev.services import conf_for
from dev.spark import InProcess, local_session


class Pickling(tasks.InProcess):
    """Tasks in this process, which get copies as Spark's do. A session starts only if asked for."""

    def __init__(self, spark=None):
        self._spark = spark

    @cached_property
    def session(self):
        return session.configured(self._spark().newSession())

    def each(self, items, work):
        return _copy(super().each(*_copy((items, work))))

    def shuffle(self, items, produce, consume, buckets):
        return _copy(super().shuffle(*_copy((items, produce, consume)), buckets))


class WithoutSpark(InProcess):
    """The launcher of `pytest --no-spark`, which is for quick rounds of development."""

    def launch(self, job_uri, secrets, sink):
        self.jobs += 1
        job.run_on(lambda: Pickling(self._spark), job_uri, secrets)


def _copy(value):
    return pickle.loads(cloudpickle.dumps(value))


def start_session(folder):
    conf = conf_for(IcebergSink(warehouse="s3://lake", catalog={"type": "glue"}))
    conf["spark.jars.packages"] += f",{POSTGRES_JDBC}"
    return local_session(folder, conf)
