"""The peer that does the whole job: Flink's PostgreSQL CDC connector, into Iceberg."""

from pathlib import Path

from benchmarks import peers, timing
from benchmarks.checks import checked_sync
from benchmarks.report import Figure, row
from benchmarks.rig import Bench, Rig
from benchmarks.workloads import ORDERS
from dev.lake import iceberg_table, iceberg_version

_JOB = Path(__file__).with_name("flink") / "job.sql"
_OPENED = ("lang", "nio", "time", "util", "util.concurrent.atomic")  # for its serialiser
_TOTALS = "SELECT count(*), sum(id), sum(qty), sum(amount), sum(length(status || note)) FROM"


def run(bench: Bench) -> None:
    changes, class_path = bench.sizes.changes // 5, peers.built("flink")
    with bench.rig() as rig:
        # The connector needs whole old rows, so both contenders read them.
        rig.source.script(f"{ORDERS} ALTER TABLE orders REPLICA IDENTITY FULL")
        lake = rig.prepared("lake", "iceberg")
        peers.prepare(rig, "flink")
        rig.source.script(f"CALL load_orders({changes}); INSERT INTO orders (id) VALUES (0)")
        rig.settle()
        ours = checked_sync(rig, lake)
        # Each insert and update writes a row, so the last insert has landed once all those have.
        theirs = _flink(rig, class_path, rows_written=changes * 9 // 10 + 1)
        # PyIceberg cannot read Flink's equality deletes.
        table = bench.spark.read.format("iceberg").load(str(_folder(rig)))
        totals = bench.spark.sql(_TOTALS + " {table}", table=table).collect()
        assert [tuple(each) for each in totals] == rig.source.query(f"{_TOTALS} orders")
    measure = f"`sync` into Iceberg, {changes:,} changes with `REPLICA IDENTITY FULL`"
    row(measure, ours, "Flink CDC into Iceberg", theirs)


def _folder(rig: Rig) -> Path:
    return rig.folder / "flink/public/orders"


def _flink(rig: Rig, class_path: str, rows_written: int) -> Figure:
    seen = 0

    def committed() -> bool:
        nonlocal seen
        if (version := iceberg_version(_folder(rig))) == seen:
            return False
        seen, snapshot = version, iceberg_table(_folder(rig)).current_snapshot()
        summary = snapshot.summary if snapshot else None
        return summary is not None and int(summary["total-records"] or 0) >= rows_written

    script = _JOB.read_text().format(port=rig.source.port, warehouse=rig.folder / "flink")
    options = [f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in _OPENED]
    options += [f"-Djava.io.tmpdir={rig.folder}"]
    command = peers.java(class_path, *options, "Mirror", timing.LIMIT_SECONDS)
    return timing.run(command, rig.env, script, until=committed).figure
