"""The kernel's tasks in a real Spark."""

import zlib

import pytest

from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.spark import session
from airflow_provider_pglogical.spark.tasks import SparkTasks


@pytest.fixture
def tasks(spark):
    return SparkTasks(session.configured(spark.newSession()))


def test_each_bucket_gets_its_messages_whole_in_a_task_of_its_own(tasks):
    def produce(item):
        return [
            (bucket, (bucket, item, bytes([item]) * (20 << 20) * bucket)) for bucket in range(3)
        ]

    def consume(messages):
        return sorted((bucket, item, zlib.crc32(data)) for bucket, item, data in messages)

    expected = [consume(produce(item)[bucket][1] for item in (7, 8)) for bucket in range(3)]
    assert sorted(tasks.shuffle([7, 8], produce, consume, 3)) == expected


def test_no_bucket_goes_on_without_an_item_that_failed(tasks, tmp_path):
    def produce(item):
        yield item, "a message"
        if item:
            raise ConfigurationError("It is wrong.")

    def consume(messages):
        (tmp_path / "done").write_text("".join(messages))

    with pytest.raises(ConfigurationError, match=r"^It is wrong\.$"):
        tasks.shuffle([0, 1], produce, consume, 2)
    assert not (tmp_path / "done").exists()
