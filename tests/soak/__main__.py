"""Inject random faults under pgbench. Every so often, all sinks must equal the source."""

import argparse
import contextlib
import itertools
import json
import math
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

from airflow_provider_pglogical import DeltaSink, IcebergSink, Table
from airflow_provider_pglogical.log import receipts
from dev import services, standalone
from dev.postgres import Server
from dev.relay import relay
from tests.soak import comparison
from tests.soak.faults import Faults
from tests.soak.reader import Reader
from tests.soak.workload import TABLES, TENANTS, Workload
from tests.support.airflow import environment
from tests.support.rig import Rig

ROUND = 25  # faults between comparisons. A later load would hide an earlier difference.
KINDS = ["continuous", "plain"]  # of the syncs in a round


def declare(rig):
    def at(name):
        return {"name": name, "warehouse": f"file://{rig.folder / name}"}

    lakes = [
        IcebergSink(**at("arrow"), writer="arrow"),
        IcebergSink(**at("history"), mode="history", tables=[*comparison.WITH_HISTORY, TENANTS]),
        DeltaSink(warehouse="s3://lake/delta", tables=[*comparison.IN_DELTA, TENANTS]),
    ]
    if rig.pipeline.spark_conn_id:
        lakes.append(IcebergSink(**at("sql"), writer="spark"))
    rig.configure(
        log_uri="s3://lake/log",
        storage_conn_id="store",
        tables=[*TABLES, "added_*", Table(TENANTS, merge_into="saas.orders")],
        sinks=[*rig.pipeline.sinks, *lakes],
        retention=timedelta(minutes=1),
        compact_every=5,
        commit_interval=timedelta(seconds=1),
    )


def soak(rig, args, stack):
    chance, injected, reader = random.Random(args.seed), Counter(), Reader(rig)
    workload = Workload(rig, chance)
    stack.callback(workload.stop)
    env = environment(rig) | standalone.environment(rig.folder / "airflow")
    env |= {"PYTHONFAULTHANDLER": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    way = stack.enter_context(relay(urlsplit(rig.storage_options["endpoint"]).port))
    relayed = rig.storage_options | {"endpoint": f"http://127.0.0.1:{way.port}"}
    env["AIRFLOW_CONN_STORE"] = json.dumps({"conn_type": "generic", "extra": relayed})
    faults = stack.enter_context(contextlib.closing(Faults(rig, workload, way, env, chance)))
    with spark_server(rig, env):
        faults.settle()
    kinds = [args.only] if args.only else KINDS
    deadline = time.monotonic() + args.minutes * 60
    for kind in itertools.cycle(kinds):
        if injected.total() >= args.faults or time.monotonic() >= deadline:
            break
        faults.continuous = kind == "continuous"
        until = min(deadline, time.monotonic() + args.minutes * 60 / len(kinds))
        with spark_server(rig, env), reader.reading() as reading:
            workload.start()
            for _ in range(min(ROUND, args.faults - injected.total())):
                injected[fault := faults.inject()] += 1
                print(f"{injected.total()} ({kind}): {fault}", flush=True)
                if reading.done() or time.monotonic() >= until:
                    break
            workload.stop()
            faults.settle()
        comparison.assert_equal(rig, workload.tables)
        comparison.assert_erased(rig, [address for _, _, address in faults.erasures])
        faults.erasures.clear()
        way.sizes.clear()
        print("Every sink equals the source.", flush=True)
    print("Published sets that were read, all whole:", dict(reader.sets))
    print("Faults:", dict(injected.most_common()))
    print("Exit statuses of the runs:", dict(faults.exits))


@contextlib.contextmanager
def spark_server(rig, env):
    """One for each round, since every killed job leaves a Python process on it."""
    if not rig.pipeline.spark_conn_id:
        yield
        return
    conf = services.conf_for(*rig.pipeline.sinks[1:])
    with services.spark_connect(rig.folder, conf, sys.executable) as port:
        env["AIRFLOW_CONN_SPARK"] = f"spark-connect://127.0.0.1:{port}"
        yield


def report(rig):
    print("pgbench transactions:", rig.value("SELECT count(*) FROM pgbench_history"))
    print("States of documents:", rig.value("SELECT count(*) FROM document_states"))
    for sink in rig.pipeline.sinks:
        marks = receipts.read(rig.log, sink).watermarks.values()
        print(f"Tables' commits in {sink.name}:", sum(mark.commit for mark in marks))
    output = (rig.folder / "output").read_text()
    print(
        "Loads, rebases, compactions:",
        *map(output.count, (": load up to", "Rebasing", "Compacting")),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=400)
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="stop injecting after these"
    )
    parser.add_argument("--only", choices=KINDS, help="by default, rounds take turns")
    parser.add_argument("--no-spark", action="store_true", help="run jobs' tasks in the syncs")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--keep", type=Path, help="a new folder for the log, the lakes and the output"
    )
    args, began = parser.parse_args(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or a continuous run outlives us
    with Server() as server, contextlib.ExitStack() as stack:
        if args.keep:
            args.keep.mkdir()
        folder = Path(args.keep or stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        rig = Rig(
            server, folder, None, ["postgres"], spark_conn_id=None if args.no_spark else "spark"
        )
        rig.storage_options = stack.enter_context(services.s3(folder))
        declare(rig)
        soak(rig, args, stack)
        report(rig)
    print(f"No difference in any sink, after {(time.monotonic() - began) / 60:.0f} minutes.")


if __name__ == "__main__":
    main()
