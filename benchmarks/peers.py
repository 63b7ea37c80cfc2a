"""Other readers of the same WAL. Each has a slot of its own, made before the workload."""

import subprocess
from collections.abc import Mapping
from pathlib import Path

from benchmarks import checks, timing
from benchmarks.report import Figure
from benchmarks.rig import Rig
from benchmarks.workloads import ORDERS
from dev import tools
from dev.process import wait_for

_PEEK = """
    SELECT count(*)
    FROM pg_logical_slot_peek_binary_changes(
        'floor', %s, NULL, 'proto_version', '1', 'publication_names', 'peers')
"""


def prepare(rig: Rig, *slots: str) -> None:
    rig.source.query("CREATE PUBLICATION peers FOR ALL TABLES")
    for slot in slots:
        rig.source.query("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", slot)


def floor(rig: Rig, end: str) -> Figure:
    """The server decodes, and nothing is sent."""
    return timing.stopwatch(rig.source.query, _PEEK, end)


def recvlogical(rig: Rig, end: str) -> Figure:
    file = rig.folder / "received"
    options = ["-o", "proto_version=1", "-o", "publication_names=peers", "-E", end, "-f", file]
    program = rig.source.programs / "pg_recvlogical"
    done = timing.run([program, "-d", rig.source.uri(), "-S", "recv", "--start", *options], rig.env)
    reached = "SELECT confirmed_flush_lsn >= %s FROM pg_replication_slots WHERE slot_name = 'recv'"
    wait_for(lambda: rig.source.query(reached, end)[0][0], "pg_recvlogical's slot to reach the end")
    file.unlink()
    return done.figure


def built(peer: str) -> str:
    """The class path of the Java program in this folder. Maven fetches its JARs on first use."""
    sources, jars = Path(__file__).with_name(peer), tools.CACHE / peer
    pom, fetched = sources / "pom.xml", jars / "pom.xml"
    if not (fetched.exists() and fetched.read_text() == pom.read_text()):
        for jar in jars.glob("*.jar"):
            jar.unlink()
        fetch = ["-q", "-B", "dependency:copy-dependencies", f"-DoutputDirectory={jars}"]
        subprocess.run(["mvn", "-f", pom, *fetch], check=True, timeout=1800)
        fetched.write_text(pom.read_text())
    javac = ["javac", "-proc:none", "-cp", f"{jars}/*", "-d", str(jars)]
    subprocess.run([*javac, *sources.glob("*.java")], check=True, timeout=300)
    return f"{jars}:{jars}/*"


def java(class_path: str, *arguments: object) -> list[object]:
    """With the heap and the collector that local Spark gets."""
    return ["java", "-Xmx2g", "-XX:+UseParallelGC", "-cp", class_path, *arguments]


def debezium(rig: Rig, changes: int) -> Figure:
    """The embedded engine, with no serialisation and a consumer that only counts."""
    properties: Mapping[str, object] = {
        "name": "bench",
        "topic.prefix": "bench",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        "database.hostname": "127.0.0.1",
        "database.port": rig.source.port,
        "database.user": "postgres",
        "database.password": "",
        "database.dbname": "postgres",
        "plugin.name": "pgoutput",
        "slot.name": "debezium",
        "publication.name": "peers",
        "snapshot.mode": "no_data",
        "tombstones.on.delete": "false",
        "max.batch.size": 20480,
        "max.queue.size": 81920,
        "poll.interval.ms": 10,
    }
    given = "".join(f"{key}={value}\n" for key, value in properties.items())
    done = timing.run(java(built("debezium"), "Count", changes), rig.env, given)
    assert int(done.output.split()[-1]) == changes
    return done.figure


def subscription(rig: Rig, end: str) -> Figure:
    """Of the orders, into a database of its own on the target's server."""
    rig.target.script("CREATE DATABASE peer")
    rig.target.script(ORDERS, "peer")
    done = "SELECT FROM pg_stat_replication WHERE application_name = 'peer' AND write_lsn >= %s"

    def apply() -> None:
        rig.target.script(
            f"CREATE SUBSCRIPTION peer CONNECTION '{rig.source.uri()}' PUBLICATION peers "
            "WITH (create_slot = false, copy_data = false, binary = true)",
            "peer",
        )
        with rig.source.connect() as watcher:
            wait_for(
                lambda: watcher.execute(done, [end]).rowcount,
                "the subscription",
                timing.LIMIT_SECONDS,
            )

    rig.target.script("ALTER SYSTEM SET wal_receiver_status_interval = 1; SELECT pg_reload_conf()")
    took = timing.stopwatch(apply)
    with rig.source.connect() as source, rig.target.connect("peer") as target:
        checks.check_copy(source, target, "orders")
    rig.target.script("DROP SUBSCRIPTION peer", "peer")
    rig.target.script("DROP DATABASE peer WITH (FORCE)")
    return took
