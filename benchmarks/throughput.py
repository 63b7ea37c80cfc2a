"""The orders workload into each sink, beside the peers. Each has a slot on the same WAL."""

from benchmarks import peers
from benchmarks.checks import checked_sync
from benchmarks.report import row
from benchmarks.rig import SINK_TITLES, Bench
from benchmarks.workloads import ORDERS


def run(bench: Bench) -> None:
    changes = bench.sizes.changes
    titles = {sink: f"`sync` into {to}, {changes:,} changes" for sink, to in SINK_TITLES.items()}
    with bench.rig() as rig:
        rig.source.script(ORDERS)
        pipelines = {sink: rig.prepared(sink, sink) for sink in titles}
        peers.prepare(rig, "floor", "recv", "debezium", "peer")
        rig.source.script(f"CALL load_orders({changes})")
        end = rig.settle()

        floor, iceberg = peers.floor(rig, end), checked_sync(rig, pipelines["iceberg"])
        row(titles["iceberg"], iceberg, "The server's decoding alone", floor)
        row("The same", iceberg, "Debezium, only counting", peers.debezium(rig, changes))
        row("The same", iceberg, "`pg_recvlogical` to a file", peers.recvlogical(rig, end))
        row(titles["delta"], checked_sync(rig, pipelines["delta"]), "Into Iceberg", iceberg)
        postgres = checked_sync(rig, pipelines["postgres"])
        row(titles["postgres"], postgres, "The server's decoding alone", floor)
        row("The same", postgres, "A subscription", peers.subscription(rig, end))
