"""The SQL cases, all in one pipeline. Each line `-- sync` runs it and compares.

`-- table: t, options` sets a table's options from that step on, and `-- sinks: a b` leaves the case
out of a pipeline that has none of those. `-- target: SQL` runs first, in the PostgreSQL sink.
"""

import re
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pytest

from airflow_provider_pglogical import PgLogical, PgOutput, Table
from dev import tools
from dev.postgres import Server

CASES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("cases/*.sql"))}
STREAM_CASES = ["basic", "toast", "key_swap", "truncate_cascade", "large_transaction", "prepared"]
PREPARED = """
CREATE TABLE t (id int PRIMARY KEY, v text);
-- sync
BEGIN; INSERT INTO t VALUES (1, 'committed'); PREPARE TRANSACTION 'yes';
BEGIN; INSERT INTO t VALUES (2, 'rolled back'); PREPARE TRANSACTION 'no';
INSERT INTO t VALUES (3, 'plain');
-- sync
COMMIT PREPARED 'yes'; ROLLBACK PREPARED 'no';
"""
EVERYTHING = PgOutput(streaming=True, two_phase=True, binary=True, messages=True)


def replay(rig, names):
    texts = {name: CASES[name].read_text() if name in CASES else PREPARED for name in names}
    kinds = {sink.kind for sink in rig.pipeline.sinks}
    only = {name: re.search(r"(?m)^-- sinks: (.*)", text) for name, text in texts.items()}
    names = [name for name in names if not only[name] or kinds & set(only[name][1].split())]
    texts, options = {name: texts[name] for name in names}, {}
    steps = {name: re.split(r"(?m)^-- sync$", text) for name, text in texts.items()}
    rig.sql("".join(f"CREATE SCHEMA {name};" for name in names))
    for step in range(max(map(len, steps.values()))):
        for name, parts in steps.items():
            for table, text in re.findall(
                r"(?m)^-- table: ([^\s,]+),? ?(.*)", "".join(parts[step : step + 1])
            ):
                options[name, table] = Table(f"{name}.{table}", **eval(f"dict({text})"))
            for sql in re.findall(r"(?m)^-- target: (.*)", "".join(parts[step : step + 1])):
                rig.target(sql)
        rig.configure(tables=[*(f"{name}.*" for name in names), *options.values()])
        script = "".join(
            f"SET search_path = {name};\n{parts[step]}\n"
            for name, parts in steps.items()
            if step < len(parts)
        )
        rig.check(script.replace("DATABASE source", f"DATABASE {rig.name}"))
    jobs = rig.launcher.jobs
    rig.check()
    assert rig.launcher.jobs == jobs, "a run with nothing to do started Spark"


def test_every_case_in_both_sinks(both):
    replay(both, CASES)

    rows = {row["id"]: row for row in both.rows("t", "edge_values").to_pylist()}
    for first in (0, 9007199254740991):  # by snapshot, and by stream
        infinite, ancient, odd = (rows[first + n] for n in (1, 2, 3))
        assert dict(infinite["_cdc_rescued"]) == {
            "d": "infinity",
            "ts": "-infinity",
            "tz": "infinity",
            "n": "1" + "0" * 44 + "1",
            "m": "NaN",
        }
        assert (infinite["ts"], infinite["b"]) == (datetime.min, b"\x00\\A\xff")
        assert (ancient["d"], ancient["m"], str(ancient["f"])) == (
            date.min,
            Decimal("-0.01"),
            "-0.0",
        )
        assert (odd["d"], odd["ts"]) == (date(2030, 2, 3), datetime(300, 5, 6, 1, 2, 3))
        assert (odd["tz"], odd["_cdc_rescued"]) == (
            datetime(1582, 10, 10, tzinfo=UTC),
            [("n", "NaN")],
        )
    rows = {row["id"]: row for row in both.rows("t", "arrays_and_json").to_pylist()}
    assert rows[12]["w"] == ["NULL", None, "", "a,b", 'x"y', "c\\d", "{z}"]
    assert dict(rows[11]["_cdc_rescued"]) == {"a": "[-1:1]={4,4,4}", "w": "{{p,NULL},{q,r}}"}


@pytest.mark.no_spark
@pytest.mark.parametrize(
    ("plugin", "transport"),
    [(EVERYTHING, "stream"), (PgLogical(), "sql"), (PgLogical(binary=True), "stream")],
    ids=["pgoutput", "pglogical", "pglogical-binary"],
)
def test_other_plugins_and_transports(make_rig, plugin, transport):
    rig = make_rig(sinks=["postgres"], plugin=plugin, transport=transport)
    replay(rig, STREAM_CASES)
    assert rig.log.head().agreement.binary == plugin.binary


@pytest.mark.slow
@pytest.mark.parametrize(
    "plugin",
    [PgLogical(), EVERYTHING],
    ids=["pglogical", "pgoutput"],
)
def test_other_plugins_into_both_lakes(make_rig, plugin):
    replay(make_rig(sinks=["iceberg", "delta"], plugin=plugin), ["key_swap", "toast"])


@pytest.mark.slow
def test_the_cases_as_if_they_were_large(make_rig, as_if_large):
    replay(make_rig(sinks=["iceberg", "postgres"]), CASES)


@pytest.mark.slow
def test_the_cases_through_the_sql_writer(make_rig):
    """It refuses two of them until their time travel is given up, as `test_partitioning` shows."""
    replay(make_rig(sinks=["iceberg-sql"]), CASES.keys() - {"rebucket", "renamed_partition_column"})


@pytest.mark.slow
def test_the_cases_in_delta(make_rig):
    replay(make_rig(sinks=["delta"]), [name for name in CASES if name != "odd_names"])


@pytest.mark.slow
@pytest.mark.parametrize("version", range(13, 19))
def test_every_server_version(make_rig, version):
    with Server(tools.postgres_bin(version)) as server:
        replay(make_rig(server, sinks=["postgres"]), CASES)
        for transport in ("sql", "stream"):
            rig = make_rig(server, sinks=["postgres"], plugin=EVERYTHING, transport=transport)
            replay(rig, STREAM_CASES)
            protocol = rig.log.head().agreement.parameters["proto_version"]
            assert int(protocol) == min(version - 12, 4)
