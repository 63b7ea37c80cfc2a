"""Each table's age, the problems that a status shows, and what an apply step tells its log."""

import logging
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from airflow_provider_pglogical import IcebergSink, PglogicalError, status_text
from airflow_provider_pglogical.cli import text as cli_text
from airflow_provider_pglogical.config.edges import parse_edge
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.steps import status
from airflow_provider_pglogical.ui import page, problems
from airflow_provider_pglogical.wording import moment
from tests.support import status_page

TABLES = """
    CREATE TABLE busy (id int PRIMARY KEY, n int); CREATE TABLE quiet (id int PRIMARY KEY);
    INSERT INTO busy VALUES (1, 0), (2, 0), (3, 0);
"""
UPDATE = "UPDATE busy SET n = n + 1 WHERE id < 3;"


def now():
    return datetime.now(UTC)


def tables(rig):
    return {(t.sink, t.table.removeprefix("public.")): t for t in status.status(rig.bound).tables}


def committed(rig, script):
    """The times between which it committed."""
    before = now()
    rig.sql(script)
    return before, now()


@pytest.mark.slow
def test_a_table_is_as_old_as_the_first_change_that_it_lacks(rig):
    changelog = IcebergSink(warehouse=str(rig.folder / "lake"), name="changes", mode="changelog")
    rig.configure(sinks=[*rig.pipeline.sinks, changelog])
    rig.start(TABLES)
    assert {(t.loading, t.complete_at) for t in tables(rig).values()} == {(True, None)}
    rig.sync()

    first, edge = committed(rig, UPDATE), rig.lsn()
    second = committed(rig, UPDATE)
    rig.capture()
    rig.capture(UPDATE)
    for (earliest, latest), end in [(first, edge), (second, None)]:
        found = tables(rig)
        for sink in ("iceberg", "changes"):
            assert earliest < found[sink, "busy"].complete_at < latest
            assert found[sink, "quiet"].complete_at == rig.log.head().captured_at
        rig.apply(end=end)
    assert {t.complete_at for t in tables(rig).values()} == {rig.log.head().captured_at}

    # A change that sends no message: no later commit may date the table.
    altered, _ = committed(rig, "ALTER TABLE busy ALTER n TYPE text USING 'x'")
    rig.capture("UPDATE busy SET n = 'y'")
    for step in (rig.snapshot, rig.sync):
        mirror = tables(rig)["iceberg", "busy"]
        assert mirror.loading
        assert mirror.complete_at < altered
        step()
    assert not any(table.loading for table in tables(rig).values())

    windows = status.windows(rig.log, 100)
    assert [each.end for each in windows[:-1]] == [each.start for each in windows[1:]]
    assert [each.changes for each in windows if each.changes] == [4, 2, 3]
    assert status.windows(rig.log, 2) == windows[-2:]


def test_a_transaction_is_mentioned_once_it_is_old_or_holds_much(rig):
    rig.configure(sinks=[])
    rig.start(TABLES)
    with rig.connect(autocommit=False, application_name="stuck") as writer:
        writer.execute(UPDATE)
        young = status.status(rig.bound)
    assert problems.of(young, None) == []
    (old,) = problems.of(replace(young, at=young.at + timedelta(minutes=11)), None)
    assert old.title == "A transaction on the source has been open for 11 min"
    assert "'stuck'" in old.cause

    def seen_by_another_role(retained):
        slot = replace(young.slot, pinned_since=None, retained_bytes=retained)
        return [each.verdict for each in problems.of(replace(young, slot=slot), None)]

    assert (seen_by_another_role(10**6), seen_by_another_role(10**10)) == ([], ["At risk"])


@pytest.mark.parametrize(("headroom", "words"), [(-5000, "0 bytes"), (None, "no limit")])
def test_the_command_the_page_and_a_sensor_say_the_same_of_headroom(headroom, words):
    facts = status_page.facts(slot={"headroom_bytes": headroom})
    (report,) = facts.statuses
    assert f"headroom {words}" in " ".join(cli_text.status(report, []).split())
    assert f"Headroom {words}" in status_page.words(page.render(facts, status_page.NOW, ""))
    assert f"Headroom: {words}" in status_text.health(report.slot, None, None)


@pytest.mark.parametrize(
    "text",
    [
        "2026-01-05T09:30:00Z",
        "2026-01-05 09:30:00 UTC",
        "2026/01/05 09:30",
        "2026/01/05, 09:30:00",
        " 2026-1-5 9:30 utc ",
        "2026.01.05 09:30 GMT",
        "2026-01-05, 10:30:00 +01:00",
        "2026-01-05 04:30:00.000000-05",
        "2026-01-05 15:00 UTC+0530",
        "20260105T093000",
        "20260105T103000+0100",
    ],
)
def test_a_time_is_read_in_its_usual_spellings(text):
    time = datetime(2026, 1, 5, 9, 30, tzinfo=UTC)
    assert parse_edge(text) == parse_edge(moment(time)) == time


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("25/12/2026 10:00", "day and month could be mixed up"),
        ("01.02.2026", "day and month could be mixed up"),
        ("2026/25/12", "neither an LSN nor a time"),
        ("2026-12-25 10:00 CET", "neither an LSN nor a time"),
        ("2026-12-25 10:00 PM", "neither an LSN nor a time"),
        ("12:00", "neither an LSN nor a time"),
        ("2026", "neither an LSN nor a time"),
        ("now", "neither an LSN nor a time"),
        ("0/x", "neither an LSN nor a time"),
    ],
)
def test_no_time_is_guessed(text, cause):
    with pytest.raises(PglogicalError, match=f"range_start is .*{cause}.*such as 2026-01-31 12:00"):
        parse_edge(text, "range_start")


@pytest.mark.parametrize("text", ["12/30", "30/12", "1/5", "01/05", "2026/12", "12/2026"])
def test_half_a_date_is_not_taken_for_an_lsn(text):
    with pytest.raises(PglogicalError, match="could be a date or an LSN") as caught:
        parse_edge(text, "range_start")
    advised = str(caught.value).split()[-1].rstrip(".")
    assert parse_edge(advised) == LSN.parse(text) == parse_edge(f"1:{text}").lsn


def test_a_repair_tells_its_period_and_its_rows_and_refuses_the_future(rig, caplog):
    caplog.set_level(logging.INFO)
    rig.sync(TABLES)
    start = now()
    rig.sync(3 * UPDATE + "DELETE FROM busy WHERE id = 3")
    report = rig.apply(start=start, repair=True).tables["public.busy"]
    assert (report.repaired, report.rewritten) == (7, 2)
    assert f"repairing the changes from {moment(start)} (LSN " in caplog.text
    assert f") to {moment(rig.log.head().reached)} (LSN " in caplog.text
    assert "public.busy: 2 rows rewritten, to repair 7 changes" in caplog.text
    with pytest.raises(PglogicalError, match=r"range_start is .* nothing to repair. Times are UTC"):
        rig.apply(start=now() + timedelta(hours=1), repair=True)


@pytest.mark.parametrize("driver", ["here", "in the cluster"])
def test_a_jobs_warning_reaches_the_task_once(make_rig, caplog, monkeypatch, driver):
    rig, ours = make_rig(sinks=["postgres"]), logging.getLogger("airflow_provider_pglogical")
    launch = rig.launcher.launch

    def unheard(*job):
        with monkeypatch.context() as patch:
            patch.setattr(ours, "handlers", [])
            patch.setattr(ours, "propagate", False)
            launch(*job)

    monkeypatch.setattr(rig.launcher, "launch", launch if driver == "here" else unheard)
    rig.sync("""
        CREATE SCHEMA o; CREATE FUNCTION o.f() RETURNS int LANGUAGE sql AS 'SELECT 1';
        CREATE TABLE quiet (id int PRIMARY KEY, p regproc); INSERT INTO quiet VALUES (1, 'o.f');
    """)
    told = [each for each in caplog.records if "The column becomes text" in each.getMessage()]
    assert [each.levelname for each in told] == ["WARNING"]
