"""Other readers of the same WAL. Each has a slot of its own, made before the workload."""

import subprocess
from pathlib import Path

from benchmarks.rig import TABLES, stopwatch
from dev import tools
from dev.process import wait_for

DEBEZIUM = Path(__file__).with_name("debezium")
_PEEK = """
    SELECT count(*)
    FROM pg_logical_slot_peek_binary_changes(
        'floor', %s, NULL, 'proto_version', '1', 'publication_names', 'peers')
"""


def prepare(rig, *slots):
    rig.sql("CREATE PUBLICATION peers FOR ALL TABLES")
    for slot in slots:
        rig.query("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", slot)


def floor(rig, end):
    """The server decodes, and nothing is sent."""
    return stopwatch(rig.query, _PEEK, end)


def recvlogical(rig, end):
    file = rig.folder / "received"
    options = ["-o", "proto_version=1", "-o", "publication_names=peers", "-E", end, "-f", file]
    program = rig.source.programs / "pg_recvlogical"
    timed = rig.run(program, "-d", rig.source.uri(rig.name), "-S", "recv", "--start", *options)
    done = "SELECT confirmed_flush_lsn >= %s FROM pg_replication_slots WHERE slot_name = 'recv'"
    wait_for(lambda: rig.query(done, end)[0][0], "pg_recvlogical's slot to reach the end")
    file.unlink()
    return timed


def debezium(rig, changes):
    """The embedded engine, with no serialisation and a consumer that only counts."""
    jars = tools.CACHE / "debezium"
    fetch = ["-q", "-B", "dependency:copy-dependencies", f"-DoutputDirectory={jars}"]
    subprocess.run(["mvn", "-f", DEBEZIUM / "pom.xml", *fetch], check=True, timeout=1800)
    subprocess.run(["javac", "-cp", jars / "*", "-d", jars, DEBEZIUM / "Count.java"], check=True)
    properties = {
        "name": "bench",
        "topic.prefix": "bench",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        "database.hostname": "127.0.0.1",
        "database.port": rig.source.port,
        "database.user": "postgres",
        "database.password": "",
        "database.dbname": rig.name,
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
    java = ["java", "-Xmx2g", "-XX:+UseParallelGC", "-cp", f"{jars}:{jars}/*"]
    timed = rig.run(*java, "Count", changes, given=given)
    assert int(timed.output.split()[-1]) == changes
    return timed


def subscription(rig, end, schema):
    """Into new tables in the target's database."""
    rig.target.script(schema, rig.name)
    done = "SELECT FROM pg_stat_replication WHERE application_name = 'peer' AND write_lsn >= %s"

    def apply():
        rig.target.script(
            f"CREATE SUBSCRIPTION peer CONNECTION '{rig.source.uri(rig.name)}' PUBLICATION peers "
            "WITH (create_slot = false, copy_data = false, binary = true)",
            rig.name,
        )
        with rig.source.connect() as watcher:
            wait_for(lambda: watcher.execute(done, [end]).rowcount, "the subscription", 3600)

    rig.target.script("ALTER SYSTEM SET wal_receiver_status_interval = 1; SELECT pg_reload_conf()")
    timed = stopwatch(apply)
    for (table,) in rig.query(TABLES):
        rig.check_copy(table)
    rig.target.script("DROP SUBSCRIPTION peer", rig.name)
    return timed
