"""Other workloads, so that no tuning is for one shape."""

from benchmarks import peers
from benchmarks.rig import show

_KINDS = [("int", "g + {}"), ("text", "'v' || g * {}"), ("numeric(12,2)", "g / 100.0 + {}")]
_KINDS += [("timestamptz", "now() + '{} s'")]


def _pgbench(rig, millions):
    uri = rig.source.uri(rig.name)
    rig.source.run("pgbench", "-i", "-q", "-s", 2, uri)
    rig.sql("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
    yield f"pgbench: {millions * 5000:,} transactions of 4 changes"
    rig.source.run("pgbench", "-n", "-M", "prepared", "-c", 2, "-t", millions * 2500, uri)


def _wide(rig, millions):
    kinds, rows = [_KINDS[n % len(_KINDS)] for n in range(99)], millions * 20_000
    columns = ", ".join(f"c{n} {kind}" for n, (kind, _) in enumerate(kinds))
    values = ", ".join(value.format(n) for n, (_, value) in enumerate(kinds))
    rig.sql(f"CREATE TABLE wide (id int PRIMARY KEY, {columns})")
    yield f"100 columns: {rows:,} inserts, {rows // 2:,} updates"
    for low in range(0, rows, 1000):
        rig.query(f"INSERT INTO wide SELECT g, {values} FROM generate_series({low}, {low + 999}) g")
    rig.query("UPDATE wide SET c0 = 0 WHERE id % 2 = 0")


def _toasted(rig, millions):
    rows = millions * 2000
    body = "(SELECT string_agg(md5(id || ' ' || n || ' ' || i), '') FROM generate_series(1, 256) i)"
    rig.sql(f"""
        CREATE TABLE pages (id int PRIMARY KEY, n int, body text);
        INSERT INTO pages SELECT id, n, {body} FROM generate_series(1, {rows}) id, abs(0) n;
    """)
    yield f"TOAST: {rows * 5:,} updates beside a value of 8 kB, {rows // 2:,} of it"
    rig.sql("UPDATE pages SET n = n + 1;" * 5 + f"UPDATE pages SET body = {body} WHERE id % 2 = 0")


def run(rigs, millions):
    for shape in (_pgbench, _wide, _toasted):
        with rigs() as rig:
            pipeline = rig.pipeline("both", "iceberg", "postgres")
            for title in shape(rig, millions):  # which writes its changes when it is resumed
                print(title)
                rig.sync(pipeline)
                peers.prepare(rig, "floor")
            floor = peers.floor(rig, rig.settle())
            show("The server's decoding: the floor", floor)
            show("Capture", rig.steps(pipeline, "capture"), floor=floor)
            for sink in pipeline.sinks:
                show(f"Apply to {sink.name}", rig.steps(pipeline, sink.name))
            rig.check(pipeline)
