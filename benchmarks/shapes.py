"""Other workloads, so that no tuning is for one shape.

Each makes its tables, yields its title, and writes its changes when it is resumed.
"""

from collections.abc import Iterator

from benchmarks import peers, workloads
from benchmarks.checks import captured_changes, check
from benchmarks.report import row
from benchmarks.rig import Bench
from dev.postgres import Server

_FLOOR = "The server's decoding alone"
_KINDS = [("int", "g + {}"), ("text", "'v' || g * {}"), ("numeric(12,2)", "g / 100.0 + {}")]
_KINDS += [("timestamptz", "now() + '{} s'")]


def _pgbench(source: Server, scale: int) -> Iterator[str]:
    each_client = scale // 400
    source.run("pgbench", "-i", "-q", "-s", 2, source.uri())
    source.script("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
    yield f"pgbench: {2 * each_client:,} transactions of 4 changes"
    source.run("pgbench", "-n", "-M", "prepared", "-c", 2, "-t", each_client, source.uri())


def _wide(source: Server, scale: int) -> Iterator[str]:
    kinds, rows = [_KINDS[n % len(_KINDS)] for n in range(99)], scale // 50
    columns = ", ".join(f"c{n} {kind}" for n, (kind, _) in enumerate(kinds))
    values = ", ".join(value.format(n) for n, (_, value) in enumerate(kinds))
    source.script(f"CREATE TABLE wide (id int PRIMARY KEY, {columns})")
    yield f"100 columns: {rows:,} inserts and {rows // 2:,} updates"
    insert = f"INSERT INTO wide SELECT g, {values} FROM generate_series"
    source.script("".join(f"{insert}({low}, {low + 999}) g;" for low in range(0, rows, 1000)))
    source.script("UPDATE wide SET c0 = 0 WHERE id % 2 = 0")


def _toasted(source: Server, scale: int) -> Iterator[str]:
    rows = scale // 500
    body = "(SELECT string_agg(md5(id || ' ' || n || ' ' || i), '') FROM generate_series(1, 256) i)"
    source.script(f"""
        CREATE TABLE pages (id int PRIMARY KEY, n int, body text);
        INSERT INTO pages SELECT id, n, {body} FROM generate_series(1, {rows}) id, abs(0) n;
    """)
    yield f"TOAST: {rows * 5:,} updates beside a value of 8 kB, and {rows // 2:,} of it"
    source.script("UPDATE pages SET n = n + 1;" * 5)
    source.script(f"UPDATE pages SET body = {body} WHERE id % 2 = 0")


def run_transactions(bench: Bench) -> None:
    """Capture alone, of the shape in which it has most to do for each change."""
    count = bench.sizes.changes // 20
    with bench.rig() as rig:
        rig.source.script(workloads.ORDERS)
        pipeline = rig.prepared("log")
        peers.prepare(rig, "floor")
        rig.source.script(workloads.single_inserts(count))
        floor, capture = peers.floor(rig, rig.settle()), rig.steps(pipeline, "capture")
        assert captured_changes(rig, pipeline) == count
    row(f"Capture, {count:,} transactions of one row", capture, _FLOOR, floor)


def run(bench: Bench) -> None:
    for shape in (_pgbench, _wide, _toasted):
        with bench.rig() as rig:
            workload = shape(rig.source, bench.sizes.changes)
            title, pipeline = next(workload), rig.prepared("both", "iceberg", "postgres")
            peers.prepare(rig, "floor")
            next(workload, None)
            floor, capture = peers.floor(rig, rig.settle()), rig.steps(pipeline, "capture")
            iceberg, postgres = (rig.steps(pipeline, sink.name) for sink in pipeline.sinks)
            check(rig, pipeline)
        row(f"Capture, {title}", capture, _FLOOR, floor)
        row("Apply that to Iceberg", iceberg)
        row("Apply that to PostgreSQL", postgres)
