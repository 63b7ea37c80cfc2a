"""How old a sink's data gets while one continuous run hands over to the next, under a scheduler."""

import statistics
import time
from dataclasses import replace

from benchmarks import age_sampler, report
from benchmarks.age import INTERVAL
from benchmarks.checks import check
from benchmarks.report import row
from benchmarks.rig import Bench
from dev.process import wait_for
from dev.standalone import Standalone

_HANDOVERS = 2
_DAG = """
import datetime
from airflow.sdk import DAG
from airflow_provider_pglogical import *

with DAG("cdc", schedule=datetime.timedelta(days=1)):
    ReplicationTaskGroup(pipeline={pipeline!r}, continuous=True)
"""


def run(bench: Bench) -> None:
    with bench.rig() as rig:
        age_sampler.create_tables(rig.source)
        pipeline = replace(rig.pipeline("handover", "iceberg"), commit_interval=INTERVAL)
        (dags := rig.folder / "dags").mkdir()
        (dags / "cdc.py").write_text(_DAG.format(pipeline=pipeline))
        env = rig.env | {"AIRFLOW__CORE__DAGS_FOLDER": str(dags)}
        with Standalone(env, rig.target) as airflow, age_sampler.reading(rig, pipeline) as newest:

            def catch_up() -> None:
                last = age_sampler.write_last(rig.source)
                wait_for(lambda: newest() >= last, "the sink", 400)

            airflow.unpause("cdc")
            catch_up()
            with age_sampler.traffic(rig.source):
                time.sleep(bench.sizes.sampled_seconds / 5)  # to warm up
                newest()
                with age_sampler.sampling(newest) as ages:
                    for ended in range(1, _HANDOVERS + 1):
                        _hand_over(airflow, ended)
            catch_up()
        check(rig, pipeline)
    interval = report.seconds(INTERVAL.total_seconds())
    measure = f"The greatest age of Iceberg across {_HANDOVERS} handovers, under a scheduler"
    row(measure, report.seconds(max(ages)), "`commit_interval`", interval)
    row("Its median", report.seconds(statistics.median(ages)), "`commit_interval`", interval)


def _hand_over(airflow: Standalone, ended: int) -> None:
    """Start a run, and wait for the last one to end, with its `maintain`."""

    def has_ended() -> bool:
        states = [run["state"] for run in airflow.api("GET", "/dags/cdc/dagRuns")["dag_runs"]]
        assert "failed" not in states, "A run failed"
        return states.count("success") == ended

    airflow.api("POST", "/dags/cdc/dagRuns", logical_date=None)
    wait_for(has_ended, "a handover", 400, pause=2)
