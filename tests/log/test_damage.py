"""Damaged files of the log and damaged watermarks, and the ways out that the errors name."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from airflow_provider_pglogical import PgLogical, PgOutput
from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.errors import GapError, PglogicalError
from airflow_provider_pglogical.log import bases, envelope
from airflow_provider_pglogical.log.documents import DamagedError
from airflow_provider_pglogical.log.formats import FORMAT
from airflow_provider_pglogical.log.log import IDENTITY_COPY, Log
from airflow_provider_pglogical.log.receipts import Receipt
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.sinks.lake import watermarks
from airflow_provider_pglogical.source import slot
from airflow_provider_pglogical.steps import drop, sync

TABLE = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1);"
INSERT = "INSERT INTO t SELECT max(id) + 1 FROM t;"
STORED = Path(__file__).parents[1] / "formats"
DAMAGE = {
    "empty": lambda file: file.write_bytes(b""),
    "version": lambda file: file.write_text(with_version(file.read_text(), 7)),
    "missing": lambda file: file.unlink(),
}


def with_version(text, version):
    return re.sub(r'"format":\d+', f'"format":{version}', text, count=1)


def left_at_the_source(rig):
    return rig.query(
        "SELECT 'slot' FROM pg_replication_slots WHERE database = current_database()"
        " UNION ALL SELECT 'publication' FROM pg_publication"
    )


@pytest.mark.parametrize(
    ("plugin", "how"), [(PgOutput, "empty"), (PgLogical, "version"), (PgOutput, "missing")]
)
def test_both_ways_out_of_a_damaged_log_json(make_rig, plugin, how):
    rig = make_rig(plugin=plugin())
    rig.start(TABLE)
    file = rig.folder / "log/log.json"
    DAMAGE[how](file)
    with pytest.raises(DamagedError, match=f"Restore it, or run .*drop.* is at {IDENTITY_COPY}"):
        rig.capture()
    shutil.copy(rig.folder / "log" / IDENTITY_COPY, file)
    assert rig.capture("INSERT INTO t VALUES (2)").changes == {"public.t": 1}

    everything = drop.droppable(rig.bound)
    DAMAGE[how](file)
    assert drop.drop(rig.bound) == everything
    assert (left_at_the_source(rig), rig.files()) == ([], set())
    rig.start()
    assert rig.capture("INSERT INTO t VALUES (3)").changes == {"public.t": 1}


@pytest.mark.parametrize("copy", [True, False], ids=["with-copy", "without-copy"])
def test_dropping_a_damaged_log_leaves_what_may_be_a_dbas(rig, caplog, copy):
    rig.start(TABLE + f"CREATE PUBLICATION {rig.name} FOR TABLE t")
    DAMAGE["empty"](rig.folder / "log/log.json")
    Store(rig.pipeline.log_uri).delete([] if copy else [IDENTITY_COPY])
    drop.drop(rig.bound)
    assert (left_at_the_source(rig), rig.files()) == ([("publication",)], set())
    assert ("cannot show who made it" in caplog.text) == (not copy)


def test_drop_takes_no_other_file_or_log_for_a_damaged_one_of_its_own(make_rig):
    owner, other = make_rig(), make_rig()
    Store(other.pipeline.log_uri).put("log.json", b"[]")
    with pytest.raises(PglogicalError, match="may be someone else's file"):
        drop.drop(other.bound)
    owner.start(TABLE)
    DAMAGE["empty"](owner.folder / "log/log.json")
    other.configure(log_uri=owner.pipeline.log_uri)
    with pytest.raises(PglogicalError, match="belongs to the pipeline"):
        drop.drop(other.bound)


@pytest.mark.parametrize("written", [2, 3, 4])
@pytest.mark.parametrize("body", ["small", "large" * 5000], ids=["plain", "compressed"])
def test_only_an_intact_document_asks_for_an_upgrade(monkeypatch, written, body):
    monkeypatch.setattr(envelope, "FORMAT", written)
    text = envelope.seal(body).decode()
    for version in {0, 3, 4, 7, 23} - {written}:
        assert envelope.unseal(with_version(text, version).encode(), "It") is None
    assert envelope.unseal(text.encode(), "It") == (written, body)
    monkeypatch.setattr(envelope, "FORMAT", written - 1)
    with pytest.raises(PglogicalError, match=f"It has format version {written}.*Upgrade"):
        envelope.unseal(text.encode(), "It")


@pytest.mark.parametrize(("written", "flipped"), [(1, 2), (2, 1)])
def test_a_manifest_is_read_whole_though_its_1_or_2_is_flipped(tmp_path, written, flipped):
    shutil.copytree(STORED / f"v{written}/log", tmp_path, dirs_exist_ok=True)
    head = Log(Store(str(tmp_path))).head()
    for file in tmp_path.glob("segments/*"):
        file.write_text(with_version(file.read_text(), flipped))
    assert head.tables
    assert Log(Store(str(tmp_path))).head() == head


def test_only_an_intact_watermark_asks_for_an_upgrade():
    receipt = Log(Store(str(STORED / "v2/log"))).read(Receipt, "receipts/iceberg.json")
    old = receipt.watermarks["public.t"]
    mark = replace(old, format=FORMAT)
    assert envelope.unseal_watermark(serialization.dumps(old), "t") == old
    state = watermarks.as_properties(mark)[watermarks.STATE]
    assert watermarks.from_state(state, "t") == mark
    fields = json.loads(envelope.seal_watermark(mark))
    unchecked = serialization.plain(old) | {"format": 7}
    for damaged in (fields | {"format": 7}, fields | {"commit": 99}, unchecked, []):
        with pytest.raises(PglogicalError, match="of t is cut short or altered"):
            envelope.unseal_watermark(json.dumps(damaged), "t")
    with pytest.raises(PglogicalError, match="of t is cut short or altered"):
        watermarks.from_state(state[:-3], "t")
    with pytest.raises(PglogicalError, match="Upgrade"):
        envelope.unseal_watermark(envelope.seal_watermark(replace(mark, format=FORMAT + 1)), "t")


def test_a_table_with_a_damaged_watermark_is_loaded_again_once_it_is_dropped(make_rig):
    rig = make_rig(sinks=["postgres"])
    rig.sync(TABLE)
    rig.target("""UPDATE _cdc.watermarks SET state = state || '{"position": "1:F/0"}'""")
    with pytest.raises(PglogicalError, match=r"watermark of public\.t is cut short or altered"):
        rig.sync("INSERT INTO t VALUES (2)")
    rig.target("DROP TABLE t")
    rig.check()


def test_a_damaged_manifest_is_refused(rig):
    rig.start(TABLE)
    rig.capture(INSERT)
    file = max(rig.folder.glob("log/segments/*"))
    text = file.read_text()
    for damaged in (text[:-9], text.replace('"inserts":1', '"inserts":0'), with_version(text, 7)):
        file.write_text(damaged)
        with pytest.raises(DamagedError, match="cut short or altered"):
            rig.apply()
    file.unlink()
    with pytest.raises(DamagedError, match="is missing"):
        rig.apply()
    assert rig.launcher.jobs == 0


def test_documents_that_can_be_made_again_are(make_rig):
    rig = make_rig(sinks=[])
    rig.sync(TABLE)
    for pattern in ("head.json", "agreement.json", "bases/*/*"):
        next(rig.folder.glob(f"log/{pattern}")).write_text("{")
    rig.sync()
    assert [base.rows for base in bases.newest(rig.log).values()] == [1]
    max(rig.folder.glob("log/segments/*")).write_text("{")
    assert len(drop.drop(rig.bound)) == 3


def test_a_damaged_file_that_the_slot_has_not_passed_does_not_stop_capture(rig, monkeypatch):
    rig.start(TABLE)
    with monkeypatch.context() as patch:
        patch.setattr(slot, "advance", lambda *_: None)
        rig.capture(INSERT)
    rig.log.store.delete(rig.log.store.list("data"))
    assert rig.capture(INSERT).changes == {"public.t": 1}
    assert rig.confirmed() == rig.log.head().end.lsn


def test_a_damaged_prepared_transaction_is_a_gap(make_rig):
    rig = make_rig(sinks=[], plugin=PgOutput(two_phase=True))
    rig.start(TABLE)
    rig.capture(f"BEGIN; {INSERT} PREPARE TRANSACTION '{rig.name}'")
    rig.log.store.delete(rig.log.store.list("data"))
    with pytest.raises(GapError, match="A prepared transaction cannot be read"):
        rig.capture(f"COMMIT PREPARED '{rig.name}'")
    sync.resnapshot(rig.bound)
    assert bases.newest(rig.log)["public.t"].rows == 2
