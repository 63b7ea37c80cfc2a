"""Runs of the real command, and what can befall them."""

import contextlib
import os
import signal
import subprocess
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

from airflow_provider_pglogical.steps.status import status
from dev.process import wait_for
from tests.support.airflow import write_file

_CUT = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name ~ 'pglogical'"
_SMALL_RANGES = """
    from airflow_provider_pglogical.postgres import copy
    copy.RANGE_BYTES = 1 << 20  # so that pgbench_accounts counts as large, and its snapshot resumes
"""
_NO_SPARK = """
    from airflow_provider_pglogical import bound_pipeline
    from tests.support.spark import WithoutSpark
    bound_pipeline.for_pipeline = lambda *_: WithoutSpark(None)
"""


class Faults:
    def __init__(self, rig, workload, relay, env, chance):
        self.rig, self.workload, self.relay = rig, workload, relay
        self.env, self.chance = env, chance
        self.output = (rig.folder / "output").open("ab")
        self.runs, self.exits = [], Counter()
        self.erasures = []  # the runs, each with the key and the address of its person
        self.continuous = False  # whether syncs are
        # Few runs get far, so each sink must have its turn to come first.
        self.files = []
        body = _SMALL_RANGES + ("" if rig.pipeline.spark_conn_id else _NO_SPARK)
        for _ in range(len(rig.pipeline.sinks)):
            first, *others = rig.pipeline.sinks
            rig.configure(sinks=[*others, first])
            self.files.append(write_file(rig, rig.folder / f"{first.name}-last", body))
        # Each with its weight. Those of the second kind start a run of their own.
        self._plain = {
            "sync killed": (7, lambda: self.kill(self.runs[0])),
            "connections cut": (3, self.cut),
            "server crashed": (1, self.crash),
            "VACUUM FULL": (1, workload.rewrite),
            "column added or dropped": (1, workload.alter_column),
            "column rewritten": (1, workload.change_type),
            "table created": (1, workload.add_table),
            "partition created or attached": (2, workload.add_partition),
            "partition dropped, detached or truncated": (2, workload.remove_partition),
            "receipts deleted": (1, lambda: rig.log.store.delete_folder("receipts")),
            "tenant created": (1, workload.add_tenant),
            "tenant altered, truncated or dropped": (2, workload.change_tenant),
            "store fails": (2, self.fail_store),
            "store stalls": (1, self.stall_store),
        }
        self._starting = {
            "sync frozen for a while": (1, self.freeze),
            "second sync started": (1, self.start),
            "resnapshot started": (
                1,
                lambda: self.resnapshot("documents", "events", "pgbench_tellers"),
            ),
            "snapshot killed": (2, self.kill_snapshot),
            "erasure started": (2, lambda: self.erase(*workload.delete_person())),
        }
        self._of_continuous = {
            "handover": (4, self.hand_over),
            "sync ended by a signal": (2, self.end),
            "plain sync started beside it": (1, lambda: self.start("sync")),
        }

    def inject(self):
        """Each fault falls while a sync is under way. Returns the name of one that did not miss."""
        while True:
            if not self.syncs():
                self.start()
                began = self.rig.log.head().number
                wait_for(
                    lambda n=began: self.rig.log.head().number > n or not self.syncs(),
                    "capture",
                    300,
                )
            time.sleep(self.chance.uniform(0, self.chance.choice([1, 6, 6, 6, 30])))
            if self.syncs():
                break
        starting = self._starting | (self._of_continuous if self.continuous else {})
        faults = self._plain | (starting if len(self.runs) < 2 else {})
        (name,) = self.chance.choices(list(faults), [weight for weight, _ in faults.values()])
        missed = faults[name][1]() is False
        return self.inject() if missed else name

    def settle(self):
        """One sync without faults must bring every sink up to date.

        A continuous one that has lived through the faults must do so itself. An erasure that has
        not succeeded is run again, and no other is.
        """
        wait_for(lambda: self.live() == self.syncs()[-1:] * self.continuous, "runs to end", 900)
        if keys := [key for run, key, _ in self.erasures if run.returncode]:
            self._succeeds(self.start(*_erasing(*keys)))
        if not self.runs:
            self.start()
        (run,) = self.runs
        if self.continuous:
            now = datetime.now(UTC)
            wait_for(lambda: self.has_reached(now) or not self.live(), "the sinks", 600, pause=2)
            run.terminate()
        self._succeeds(run)

    def _succeeds(self, run):
        code = run.wait(900)
        self.live()
        assert code == 0, Path(self.output.name).read_text()[-3000:]

    def has_reached(self, time):
        tables = status(self.rig.bound).tables
        return all(each.complete_at and each.complete_at >= time for each in tables)

    def syncs(self):
        """The runs that count as the sync under way."""
        return [run for run in self.live() if not self.continuous or "--continuous" in run.args]

    def start(self, *command):
        name, *options = command or ["sync", *["--continuous"] * self.continuous]
        arguments = ["airflow", "pglogical", name, self.chance.choice(self.files), *options]
        streams = {"stdout": self.output, "stderr": self.output}
        self.runs.append(
            subprocess.Popen(arguments, env=self.env, start_new_session=True, **streams)
        )
        return self.runs[-1]

    def live(self):
        for run in [run for run in self.runs if run.poll() is not None]:
            self.runs.remove(run)
            self.exits[run.returncode] += 1
        return self.runs

    def close(self):
        for run in self.live():
            run.send_signal(signal.SIGABRT)  # one that hangs then prints its threads' stacks
            run.wait(60)
        self.output.close()

    def kill(self, run):
        _signal(run, signal.SIGKILL)
        run.wait(60)

    def hand_over(self):
        (old,) = self.runs
        self.start()
        old.wait(600)

    def end(self):
        (run,) = self.runs
        run.send_signal(self.chance.choice([signal.SIGINT, signal.SIGTERM]))
        run.wait(600)

    def cut(self):
        """The sync holds no connection while it writes a lake, and may end before its next."""
        wait_for(lambda: not self.live() or self.rig.query(_CUT), "a connection", 900)
        return bool(self.runs)

    def freeze(self):
        """A driver that lives on, while a newer one works."""
        frozen = self.runs[0]
        _signal(frozen, signal.SIGSTOP)
        self.start()
        time.sleep(8)
        _signal(frozen, signal.SIGCONT)

    def crash(self):
        self.workload.stop()
        self.rig.server.stop()
        self.rig.server.start()
        self.workload.start()

    def fail_store(self):
        """All its requests, or some of them or of their answers."""
        self.relay.loss = self.chance.choice([1, 0.1])
        time.sleep(self.chance.choice([1, 3, 8]))
        self.relay.loss = 0

    def stall_store(self):
        """At times for longer than a lease lasts, and than a request waits for its answer."""
        self.relay.flowing.clear()
        time.sleep(self.chance.choice([2, 2, 5, 35]))
        self.relay.flowing.set()

    def erase(self, key, address):
        self.erasures.append((self.start(*_erasing(key)), key, address))

    def resnapshot(self, *tables):
        self.start("resnapshot", "--table", self.chance.choice(tables))

    def kill_snapshot(self):
        """As soon as it has recorded its plan or a range. It may end before that is seen."""

        def recorded():
            return set(self.rig.log.store.list("snapshots"))

        before = recorded()
        self.resnapshot("pgbench_accounts")
        run, files = self.runs[-1], self.chance.randint(1, 6)
        wait_for(
            lambda: len(recorded() - before) >= files or run.poll() is not None, "a snapshot", 900
        )
        running = run.poll() is None
        self.kill(run)
        return running


def _erasing(*keys):
    return "erase", "--table=people", "--column=id", *(f"--value={key}" for key in keys), "--yes"


def _signal(run, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(run.pid, number)
