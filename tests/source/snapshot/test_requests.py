"""A retry of a request for new bases goes on with the tables that it has yet to copy."""

from datetime import timedelta

import pytest

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import resnapshots
from airflow_provider_pglogical.source.snapshot.snapshotter import Snapshotter

TABLES = "".join(
    f"CREATE TABLE {name} (id int PRIMARY KEY); INSERT INTO {name} VALUES (1);" for name in "ab"
)


def fail_after_one_table(rig, monkeypatch):
    """Return the table that is left."""
    publish, published = Snapshotter.publish, []

    def publish_once(self, base):
        if published:
            raise TransientError("The log is full.")
        published.append(base.definition.name)
        return publish(self, base)

    with monkeypatch.context() as patch:
        patch.setattr(Snapshotter, "publish", publish_once)
        with pytest.raises(TransientError, match="The log is full"):
            rig.snapshot("*")
    return {"public.a", "public.b"} - set(published)


def test_a_retry_copies_the_rest_and_a_new_request_all(rig, monkeypatch):
    rig.start(TABLES)
    left = fail_after_one_table(rig, monkeypatch)
    assert rig.snapshot("*").rows.keys() == left
    assert len(rig.snapshot("*").rows) == 2

    (finished,) = {"public.a", "public.b"} - fail_after_one_table(rig, monkeypatch)
    assert rig.snapshot(finished).rows == {finished: 1}


def test_a_request_that_was_given_up_begins_anew(rig, monkeypatch):
    rig.start(TABLES)
    fail_after_one_table(rig, monkeypatch)
    (path,) = rig.log.list("runs")
    tried = rig.log.read(resnapshots.Resnapshot, path)
    rig.log.put(path, resnapshots.Resnapshot(tried.tried_at - timedelta(days=2), tried.replaced))
    assert len(rig.snapshot("*").rows) == 2
