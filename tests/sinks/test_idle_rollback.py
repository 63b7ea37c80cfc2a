"""A sink that went back is noticed by the next run, although no table has changes."""

from datetime import UTC, datetime

import pytest

from airflow_provider_pglogical import PglogicalError
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.plan import freshness
from airflow_provider_pglogical.sinks.iceberg.access import IcebergAccess
from airflow_provider_pglogical.steps import status, verify
from airflow_provider_pglogical.ui import problems
from tests.sinks import test_rollback as ways

pytestmark = pytest.mark.no_spark
slow = pytest.mark.slow
TABLE = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)"


def no_spark(*_):
    raise TransientError("spark-submit failed.\npassword=swordfish")


def found(rig):
    return problems.of(status.status(rig.bound), None)


@pytest.mark.parametrize(
    "way",
    [
        ways.Iceberg,
        ways.Postgres,
        *(
            pytest.param(way, marks=slow)
            for way in (ways.IcebergHalfway, ways.IcebergCompaction, ways.Delta)
        ),
    ],
)
def test_it_is_not_current_until_it_is_set_right(make_rig, monkeypatch, way):
    rig = ways.mirror_and_changelog(make_rig, way.sink)
    sink = way(rig)
    sink.save()
    before = datetime.now(UTC)
    rig.sync("INSERT INTO t VALUES (3); DELETE FROM t WHERE ctid = '(0,2)'")

    def fresh():
        return freshness.measure(rig.log, rig.pipeline.sinks[-1], "public.t", before).reached

    assert fresh()
    sink.go_back()
    with monkeypatch.context() as patch, pytest.raises(PglogicalError, match="spark-submit failed"):
        patch.setattr(rig.launcher, "launch", no_spark)
        rig.sync()
    assert (rig.states(), fresh()) == ({"public.t": "behind"}, False)
    assert "as after a rollback" in found(rig)[-1].cause

    rig.sync()
    ways.assert_right(rig, ["delete"] + ["insert"] * 4)
    assert (rig.states(), fresh(), found(rig)) == ({"public.t": "current"}, True, [])
    jobs = rig.launcher.jobs
    assert (rig.sync(), rig.launcher.jobs) == ({}, jobs)


def test_a_sink_that_only_spark_can_read_is_checked_in_each_run(rig, monkeypatch):
    def unreachable(*_):
        raise OSError("No route to host")

    rig.sync(TABLE)
    monkeypatch.setattr(IcebergAccess, "read_watermarks", unreachable)
    assert (rig.sync(), rig.states()) == ({}, {"public.t": "current"})
    rig.tamper("DROP TABLE t")
    assert rig.check()["public.t"].loaded


@slow
def test_another_programs_compaction_starts_no_job_and_verify_loads_what_was_dropped(make_rig):
    rig = make_rig(compact_every=None)
    rig.sync(TABLE)
    rig.lake_sql(ways.REWRITE.format("t"))
    jobs = rig.launcher.jobs
    assert (rig.sync(), rig.launcher.jobs) == ({}, jobs)
    rig.tamper("DROP TABLE t")
    assert verify.findings(verify.verify(rig.bound)) == {}


def test_status_shows_that_the_last_apply_failed_until_one_succeeds(make_rig):
    rig = make_rig(sinks=["postgres"])
    rig.sync(TABLE)
    target, rig.uris["target"] = rig.uris["target"], rig.server.uri("no_such_database")
    with pytest.raises(PglogicalError, match="no_such_database"):
        rig.sync()
    (problem,) = found(rig)
    assert (problem.verdict, problem.level) == ("Failing", "error")
    assert problem.title == "The last apply to postgres failed"
    assert "no_such_database" in problem.cause
    rig.uris["target"] = target
    rig.sync()
    assert found(rig) == []


def test_the_receipt_keeps_none_of_sparks_output(rig, monkeypatch):
    rig.start(TABLE)
    monkeypatch.setattr(rig.launcher, "launch", no_spark)
    with pytest.raises(TransientError, match="swordfish"):
        rig.apply()
    assert found(rig)[0].cause == "spark-submit failed."
