"""Snapshots of large tables that are cut short, take long, and tell how far they are."""

import io
import logging
import multiprocessing
import re
import signal
from dataclasses import replace
from datetime import timedelta

import pytest
from rich.console import Console

from airflow_provider_pglogical import PglogicalError
from airflow_provider_pglogical.cli import terminal, text
from airflow_provider_pglogical.config.serialization import plain, restore
from airflow_provider_pglogical.log import bases, retention
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.source.snapshot import ranges
from airflow_provider_pglogical.steps import setup, status
from airflow_provider_pglogical.steps.maintain import maintain
from airflow_provider_pglogical.ui import page
from tests.support import killing, status_page
from tests.support.dying import Killed
from tests.support.logs import assert_base_equal

ROWS, RANGE_BYTES = 20_000, 256 << 10
LARGE = f"""
    CREATE TABLE t (id int PRIMARY KEY, v text, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
    INSERT INTO t SELECT g, md5(g::text), CASE WHEN g % 5000 = 1 THEN repeat('x', 9000) END FROM generate_series(1, {ROWS}) g;
"""
# Rows on both sides of any range's edge move, change keys, and keep their large values.
CHURN = f"""
    UPDATE t SET v = 'moved' WHERE id IN (1, 2, {ROWS - 4999}); DELETE FROM t WHERE id IN (3, {ROWS});
    VACUUM t; UPDATE t SET id = -id WHERE id IN (5001, {ROWS - 1}); INSERT INTO t VALUES (3, 'again');
"""


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(copy, "RANGE_BYTES", RANGE_BYTES)
    monkeypatch.setattr(ranges, "_RANGES_AT_LEAST", 8)


def die():
    raise Killed


def test_a_load_that_is_killed_at_70_percent_reads_little_twice(make_rig):
    rig = make_rig(sinks=[])
    rig.sql(LARGE + "CREATE TABLE small (id int PRIMARY KEY); INSERT INTO small VALUES (1)")
    before = rig.rows_read()
    arguments = rig.pipeline, rig.uris, RANGE_BYTES, 0.7
    process = multiprocessing.get_context("spawn").Process(
        target=killing.snapshot_until, args=arguments
    )
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL
    assert bases.newest(rig.log).keys() == {"public.small"}

    report = status.status(rig.bound)
    (progress,) = report.snapshots
    assert 0.6 < progress.fraction < 0.75
    assert re.search(
        r"public\.t: 1\d,\d+ rows, \d of \d MB \(\d+%\), 0:00:\d\d left", text.status(report, [])
    )

    facts = replace(status_page.facts(), statuses=[restore(status.Status, plain(report))])
    assert f"Snapshots under way public.t {progress}" in status_page.words(
        page.render(facts, report.at, "")
    )

    rig.sync(CHURN)
    assert ROWS < rig.rows_read() - before < 1.25 * ROWS
    assert_base_equal(rig)
    assert not status.status(rig.bound).snapshots
    assert not any(path.startswith(("snapshots/", "attempts/")) for path in rig.files())


def test_no_transaction_spans_two_ranges(rig, before_range):
    holding = "SELECT query FROM pg_stat_activity WHERE datname = current_database() AND backend_xmin IS NOT NULL AND backend_type <> 'autovacuum worker' AND pid <> pg_backend_pid()"
    seen = []
    before_range(4, lambda: (seen.append(rig.query(holding)), rig.sql(CHURN)))
    rig.sync(LARGE)
    assert_base_equal(rig)
    assert seen == [[]]


def test_a_snapshot_goes_on_after_it_lost_its_connections(rig, before_range):
    cut = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    rig.sql(LARGE)
    before = rig.rows_read()
    before_range(4, lambda: rig.query(cut))
    with pytest.raises(PglogicalError, match=r"[Rr]etry"):
        rig.sync()
    rig.sync(CHURN)
    assert rig.rows_read() - before < 1.05 * ROWS
    assert_base_equal(rig)


def test_a_snapshot_outlasts_the_retention(rig, before_range):
    rig.configure(retention=timedelta(microseconds=1))

    def runs_pass():
        for script in (CHURN, "UPDATE t SET v = '' WHERE id = 9"):
            rig.capture(script)
            maintain(rig.bound)

    before_range(4, runs_pass)
    rig.sql(LARGE)
    before = rig.rows_read()
    rig.sync()
    assert rig.rows_read() - before < 1.05 * ROWS
    assert_base_equal(rig)


def test_a_base_whose_files_were_swept_is_not_published(rig, before_range, monkeypatch):
    def sweep_it():
        with monkeypatch.context() as patch:
            patch.setattr(retention, "_ABANDONED", timedelta(days=-1))
            retention.sweep(rig.log)

    before_range(4, sweep_it)
    with pytest.raises(PglogicalError, match="deleted as those of a dead task"):
        rig.sync(LARGE)
    assert not bases.newest(rig.log)
    rig.sync()
    assert_base_equal(rig)


@pytest.mark.parametrize(
    "ddl", ["VACUUM FULL t", "ALTER TABLE t ALTER v TYPE text USING upper(v)", "TRUNCATE t"]
)
def test_a_table_that_was_rewritten_between_two_runs_starts_over(rig, before_range, ddl, caplog):
    before_range(4, die)
    with pytest.raises(Killed):
        rig.sync(LARGE)
    rig.sync(f"{CHURN} {ddl}; INSERT INTO t VALUES (0)")
    assert_base_equal(rig)
    assert "its snapshot starts over" in caplog.text


def test_partitions_without_a_key_stay_done(make_rig, monkeypatch):
    rig = make_rig(sinks=["postgres"], snapshot_connections=1)
    rig.sql("CREATE TABLE t (id int, v text) PARTITION BY HASH (id);" + "".join(
        f"CREATE TABLE t{n} PARTITION OF t FOR VALUES WITH (MODULUS 4, REMAINDER {n}); ALTER TABLE t{n} REPLICA IDENTITY FULL;"
        for n in range(4)
    ) + f"INSERT INTO t SELECT g, md5(g::text) FROM generate_series(1, {ROWS}) g")  # fmt: skip
    before, add = rig.rows_read(), bases.add

    def dying(log, *more):
        add(log, *more)
        if len(bases.current(log)) == 3:
            die()

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(bases, "add", dying)
        rig.sync()
    rig.sync("INSERT INTO t SELECT g FROM generate_series(1, 20) g")
    assert rig.rows_read() - before < 1.05 * ROWS
    rig.assert_equal()


def test_the_terminal_has_a_bar_and_a_log_has_lines(rig, monkeypatch, caplog):
    console = Console(file=io.StringIO(), force_terminal=True, width=120, markup=False)
    monkeypatch.setattr(terminal, "_console", console)
    monkeypatch.setattr(
        logging.getLogger("airflow_provider_pglogical"), "handlers", [terminal._lines]
    )
    caplog.set_level(logging.INFO)
    rig.sql(LARGE)
    setup.create(rig.bound)
    with terminal.working("Syncing"):
        rig.snapshot()
    figures = r"20,000 rows, \d of \d MB \(100%\), 0:00:00 left"
    assert re.search(rf"public\.t .*━+.* {figures}", console.file.getvalue())
    assert re.search(rf"public\.t: copied {figures}", caplog.text)
