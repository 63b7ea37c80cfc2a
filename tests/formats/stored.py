"""A tiny log and its sinks, kept as text. `python -m tests.formats.stored` writes a new format's."""

import base64
import re
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

from airflow_provider_pglogical import DeltaSink, IcebergSink, PostgresSink
from airflow_provider_pglogical.log.formats import FORMAT
from tests.formats import moving

HERE = Path(__file__).parent

# What the source did: up to its base, up to the sinks' watermarks, and up to the log's head.
HISTORY = [
    """CREATE TABLE t (id int PRIMARY KEY, day date, big text);
       ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
       INSERT INTO t SELECT g, 'infinity', repeat(g::text, 2500) FROM generate_series(1, 3) g;""",
    """UPDATE t SET day = '2026-01-01' WHERE id = 1; DELETE FROM t WHERE id = 3;""",
    """UPDATE t SET id = 4 WHERE id = 2; ALTER TABLE t ADD n int;
       INSERT INTO t VALUES (5, NULL, 'new', 5);""",
]
CHANGELOG = PostgresSink(conn_id="target", name="changelog", mode="changelog")


def mirrors(folder):
    return [
        PostgresSink(conn_id="target"),
        IcebergSink(warehouse=str(folder / "lake")),
        DeltaSink(warehouse=str(folder / "delta")),
    ]


def declare(rig):
    """Give a rig the stored pipeline, whose age must set off no maintenance."""
    rig.configure(name="stored", sinks=[CHANGELOG, *mirrors(rig.folder)])
    rig.configure(retention=timedelta(days=36500), compact_every=None)


def restore(rig, stored):
    """Unpack into the rig's own folder, as if the release had written there."""
    declare(rig)
    for file in filter(Path.is_file, stored.rglob("*")):
        path, data = rig.folder / file.relative_to(stored), file.read_bytes()
        if file.suffix == ".base64":
            path, data = path.with_suffix(""), base64.decodebytes(data)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    rig.server.script((rig.folder / "target.sql").read_text(), f"{rig.name}_target")
    written_in = Path(moving.iceberg_location(rig.folder / "lake/public/t")).parents[2]
    for table in rig.folder.glob("lake/*/*"):
        moving.move_iceberg_table(table, str(written_in), str(rig.folder))
    for old, new in zip(mirrors(written_in), mirrors(rig.folder), strict=True):
        moving.move_receipt(rig.log, old, new)


def store(rig, stored):
    declare(rig)
    rig.sync(HISTORY[0])
    rig.sync(HISTORY[1])
    rig.capture(HISTORY[2])
    dump = rig.server.run("pg_dump", "--inserts", "--no-owner", rig.uris["target"])
    (rig.folder / "target.sql").write_text(re.sub(r"(?m)^((--|\\|SET |SELECT ).*)?\n", "", dump))
    hints = rig.folder.glob("lake/*/*/metadata/version-hint.text")
    newest = [hint.with_name(f"v{hint.read_text()}.metadata.json") for hint in hints]
    for file in filter(Path.is_file, rig.folder.rglob("*")):
        old = file.name.endswith(".metadata.json") and file not in newest
        if not (old or file.suffix in (".crc", ".lock")):
            path, data = stored / file.relative_to(rig.folder), file.read_bytes()
            if file.suffix in (".arrows", ".avro", ".parquet"):
                path, data = path.with_name(f"{path.name}.base64"), base64.encodebytes(data)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)


def main():
    from dev.postgres import Server
    from tests import conftest
    from tests.support.rig import Rig
    from tests.support.spark import start_session

    if (stored := HERE / f"v{FORMAT}").exists():
        sys.exit(f"{stored} exists. What a release has stored is never written again.")
    spark = start_session(conftest.HOME)
    with Server() as server, tempfile.TemporaryDirectory(prefix="pglogical-formats-") as folder:
        store(Rig(server, Path(folder), lambda: spark, ["postgres"]), stored)


if __name__ == "__main__":
    main()
