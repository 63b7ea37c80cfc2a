"""Little work: few changes to a large table, a small window, and none at all."""

import statistics
from dataclasses import replace

from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.store import Store
from benchmarks.rig import show
from benchmarks.throughput import ORDERS
from dev import services

_FILL = """
    INSERT INTO orders SELECT g, g % 50000, 'new', g % 1000, g % 10, now(), now(), false,
                              md5(g::text)::uuid, md5(g::text) FROM generate_series(1, {rows}) g
"""
_SCATTER = "UPDATE orders SET qty = qty + 1 WHERE id IN (SELECT generate_series(1, {rows}, {step}))"


def _loaded(rig, rows):
    rig.sql(ORDERS + _FILL.format(rows=rows))
    rig.settle()
    rig.sync(lake := rig.pipeline("lake", "iceberg"))
    return lake


def _size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def scattered(rigs, millions):
    print("10,000 scattered updates")
    smaller = {}
    for rows in (millions * 200_000, millions * 2_000_000):
        with rigs() as rig:
            lake = _loaded(rig, rows)
            rig.sql(_SCATTER.format(rows=rows, step=rows // 10_000))
            rig.settle()
            before, timed = _size(rig.lake(lake)), rig.sync(lake)
            written = (_size(rig.lake(lake)) - before) / 1e6
            rig.check(lake)
        show(f"Into {rows:,} rows, writing {written:.2f} MB", timed, **smaller)
        smaller = {"smaller": timed}


def window(rigs, millions):
    print("A window of 1,000 changes, capture to commit; the median of three")
    with rigs() as rig:
        lake = _loaded(rig, 100_000)

        def windows(pipeline, count):
            for _ in range(count):
                rig.sql(_SCATTER.format(rows=100_000, step=100))
                yield rig.steps(pipeline, "capture", "iceberg")

        submit = statistics.median_low(windows(lake, 3))
        with services.spark_connect(rig.folder, services.conf_for(*lake.sinks)) as port:
            rig.env["AIRFLOW_CONN_SPARK"] = f"spark-connect://127.0.0.1:{port}"
            warming = list(windows(replace(lake, spark_conn_id="spark"), 8))
        rig.check(lake)
    show("spark-submit", submit)
    show("Spark Connect, after five windows", statistics.median_low(warming[5:]), submit=submit)


def idle(rigs, millions):
    print("A run with nothing to do; the median of five")
    with rigs() as rig:
        lake, fewer = _loaded(rig, 1000), {}
        rig.env["JAVA_HOME"] = str(rig.folder)  # so a run that wants a JVM fails
        for segments in (10, 10_000):
            log = Log(Store(lake.log_uri))
            head = log.head()
            assert not head.changes
            for number in range(head.number + 1, segments):
                log.append(replace(head, number=number, start=head.end))
            timed = statistics.median_low(rig.steps(lake, "sync") for _ in range(5))
            show(f"With {segments:,} segments", timed, **fewer)
            fewer = {"fewer": timed}
