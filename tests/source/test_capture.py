"""Windows, transports, and the protocol's features, on a real server."""

from itertools import pairwise

import pytest

from airflow_provider_pglogical import PgLogical, PglogicalError, PgOutput
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.source import negotiation, slot
from airflow_provider_pglogical.steps import inspect
from airflow_provider_pglogical.steps.negotiate import negotiate
from dev.postgres import Server

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text);"
STREAM_EARLY = "ALTER DATABASE {} SET logical_decoding_work_mem = '64kB';"
transports = pytest.mark.parametrize("transport", ["sql", "stream"])
plugins = pytest.mark.parametrize("plugin", [PgOutput, PgLogical])


def ids(changes):
    return [int(change["new"]["id"]) for change in changes if "new" in change]


def inserts(numbers):
    return "".join(f"INSERT INTO t VALUES ({number});" for number in numbers)


@transports
def test_a_window_holds_the_commits_below_its_end(make_rig, transport):
    rig = make_rig(transport=transport)
    rig.start(TABLE)
    rig.sql(inserts([1, 2, 3]))
    waiting = list(inspect.in_slot(rig.bound))
    second = LSN.parse(waiting[1]["commit_lsn"])
    for end, expected in [(second, [1]), (LSN(second + 1), [1, 2]), (second, [1, 2])]:
        rig.capture(end_lsn=end)
        assert ids(rig.changes()) == expected
        assert rig.confirmed() == rig.log.head().end.lsn >= end
    rig.capture()
    assert rig.changes() == waiting


@transports
def test_bounded_windows_tile_and_never_cut_a_transaction(make_rig, transport):
    rig = make_rig(transport=transport)
    rig.start(TABLE)
    for first, bound in [(0, {"max_changes": 6}), (31, {"max_bytes": 1000})]:
        rows, head = range(first, first + 31), rig.log.head().number
        script = f"{inserts(rows[:10])} BEGIN; {inserts(rows[10:30])} COMMIT; {inserts(rows[30:])}"
        assert rig.capture(script, **bound).windows > 2
        segments = [rig.log.segment(n) for n in range(head, rig.log.head().number + 1)]
        assert all(one.end == other.start for one, other in pairwise(segments))
        assert max(segment.changes for segment in segments[1:]) >= 20
    assert ids(rig.changes()) == list(range(62))


def test_a_quiet_table_on_a_busy_server_holds_no_wal(rig):
    rig.configure(tables=["t"])
    rig.start(TABLE)
    rig.sql("CREATE TABLE noise AS SELECT generate_series(1, 20000)")
    noise_end = rig.lsn()
    for _ in range(2):
        assert rig.capture("CHECKPOINT").changes == {}
    with rig.bound.source.connect() as connection:
        assert slot.read(connection, rig.name).restart_lsn >= noise_end


def test_asynchronous_commits_are_waited_for(make_rig):
    with Server() as with_the_usual_delay:
        rig = make_rig(with_the_usual_delay)
        rig.start(TABLE)
        with rig.connect() as connection:
            connection.execute("SET synchronous_commit = off")
            connection.execute(inserts([1]))
            assert rig.capture().changes == {"public.t": 1}


@plugins
def test_both_transports_give_the_same_changes(make_rig, plugin):
    rig = make_rig(plugin=plugin(binary=True), transport="sql")
    rig.start(TABLE)
    first = rig.pipeline
    rig.configure(name=f"{rig.name}_2", log_uri=str(rig.folder / "2"), transport="stream")
    rig.start()
    rig.capture(inserts(range(5)) + "UPDATE t SET id = -id, v = 'é'; DELETE FROM t; TRUNCATE t")
    streamed, rig.pipeline = rig.changes(), first
    rig.capture()
    assert streamed == rig.changes()
    assert [c["operation"] for c in streamed[4::5]] == ["insert", "update", "delete"]
    assert (streamed[-1]["operation"], streamed[-1]["table"]) == ("truncate", "public.t")


@transports
def test_streamed_transactions_interleave_abort_and_span_windows(make_rig, transport):
    rig = make_rig(plugin=PgOutput(streaming=True), transport=transport)
    rig.start(TABLE + STREAM_EARLY.format(rig.name))
    fill = "INSERT INTO t SELECT generate_series({0}, {0} + 1999)".format
    with rig.connect() as one, rig.connect() as two, rig.connect() as doomed:
        for connection, first in [(one, 0), (two, 10000), (doomed, 20000)]:
            connection.execute(f"BEGIN; {fill(first)}")
        one.execute(f"SAVEPOINT a; {fill(30000)}; SAVEPOINT b; {fill(40000)}; RELEASE b")
        assert rig.capture(inserts([-1]), max_changes=10).changes == {"public.t": 1}
        one.execute(f"ROLLBACK TO a; {fill(2000)}")
        two.execute(f"{fill(12000)}; COMMIT")
        doomed.execute("ROLLBACK")
        rig.capture()
        one.execute("COMMIT")
    rig.capture()
    changes = rig.changes()
    assert ids(changes) == [-1, *range(10000, 14000), *range(4000)]
    assert [change["position"] for change in changes[-4000:]] == list(range(4000))
    assert rig.value(
        "SELECT stream_txns FROM pg_stat_replication_slots WHERE slot_name = %s", rig.name
    )


@transports
def test_a_prepared_transaction_waits_in_the_log_until_it_is_decided(make_rig, transport):
    rig = make_rig(plugin=PgOutput(two_phase=True, streaming=True), transport=transport)
    rig.start(TABLE + STREAM_EARLY.format(rig.name))
    rig.capture(f"""
        {inserts([-1])}
        BEGIN; INSERT INTO t SELECT generate_series(1, 3000); PREPARE TRANSACTION 'streamed';
        BEGIN; {inserts([0])} PREPARE TRANSACTION 'yes';
        BEGIN; {inserts([-2])} PREPARE TRANSACTION 'no';
    """)
    rig.capture(inserts([-3]))
    assert (len(rig.log.head().prepared), ids(rig.changes())) == (3, [-1, -3])
    rig.configure(plugin=PgOutput())  # the slot stays two-phase, whatever is asked of it
    rig.capture(
        "COMMIT PREPARED 'yes'; COMMIT PREPARED 'streamed'; ROLLBACK PREPARED 'no';" + inserts([-4])
    )
    assert ids(rig.changes()) == [-1, -3, *range(3001), -4]
    assert rig.log.head().prepared == ()


def test_a_plain_slot_stays_plain_until_two_phase_is_asked_for(make_rig):
    rig = make_rig(plugin=PgOutput(streaming=True, binary=True, messages=True))
    rig.start(TABLE)
    negotiate(rig.bound)
    rig.capture(f"BEGIN; {inserts([1])} PREPARE TRANSACTION 'early'")
    list(inspect.in_slot(rig.bound))
    assert not rig.value(
        "SELECT two_phase FROM pg_replication_slots WHERE slot_name = %s", rig.name
    )
    rig.configure(plugin=PgOutput(two_phase=True))
    rig.capture(inserts([2]))
    rig.capture("COMMIT PREPARED 'early'")
    assert ids(rig.changes()) == [2, 1]


@plugins
def test_origins_are_kept_or_filtered(make_rig, plugin):
    rig = make_rig(plugin=plugin(origin="any"))
    rig.start(f"{TABLE} SELECT pg_replication_origin_create('{rig.name}')")
    replicated = f"SELECT pg_replication_origin_session_setup('{rig.name}');"
    rig.capture(inserts([1]) + replicated + inserts([2]))
    rig.configure(plugin=plugin(origin="none"))
    rig.capture(inserts([3]) + replicated + inserts([4]))
    assert [change["origin"] for change in rig.changes()] == [None, rig.name, None]
    assert ids(rig.changes()) == [1, 2, 3]


@transports
def test_each_logical_message_comes_once_wherever_windows_end(make_rig, transport):
    rig = make_rig(plugin=PgOutput(messages=True), transport=transport)
    rig.start(TABLE)
    script = """
        SELECT pg_logical_emit_message(false, 'app', 'now');
        BEGIN; INSERT INTO t VALUES (-1); SELECT pg_logical_emit_message(true, 'app', 'é'); COMMIT;
    """
    rig.capture(script, max_changes=1)
    assert [change.get("content") for change in rig.changes()] == ["now", None, "é"]

    # A message outside a transaction is one WAL record, inside which a window may be told to end.
    sizes, start = [1, 900, 2500, 0, 20_000, 700], rig.lsn()
    emit = "SELECT pg_logical_emit_message(false, 'app', repeat('x', {0})); INSERT INTO t VALUES ({0});"
    rig.sql("".join(map(emit.format, sizes)))
    rig.capture(max_bytes=(rig.lsn() - start) // 12)
    changes = rig.changes()[3:]
    assert [len(each["content"]) for each in changes[::2]] == sizes == ids(changes[1::2])


def test_several_publications_with_odd_names(make_rig):
    rig = make_rig(plugin=PgOutput(publications=['It\'s, "One"', "two"]))
    rig.start("""
        CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY);
        CREATE PUBLICATION "It's, ""One""\" FOR TABLE t; CREATE PUBLICATION two FOR TABLE u;
    """)
    for number, transport in enumerate(["sql", "stream"]):
        rig.configure(transport=transport)
        changes = rig.capture(f"{inserts([number])} INSERT INTO u VALUES ({number})").changes
        assert changes == {"public.t": 1, "public.u": 1}


def test_binary_falls_back_to_text_and_says_why(make_rig):
    rig = make_rig(plugin=PgOutput(binary=True))
    rig.start(TABLE)
    assert negotiate(rig.bound).parameters["binary"] == "on"
    rig.capture(
        "ALTER TABLE t ADD acl aclitem[]; INSERT INTO t VALUES (1, '', '{=r/postgres}'); ALTER TABLE t DROP acl"
    )
    assert "no binary output function" in rig.log.head().agreement.notes[0]
    assert ids(rig.changes()) == [1]
    rig.sql("ALTER TABLE t ADD span interval")
    (note,) = negotiate(rig.bound).notes
    assert "column 'span' of public.t is interval" in note


def test_pglogical_answers_on_an_idle_slot_and_a_refusal_falls_back(make_rig, monkeypatch):
    rig = make_rig(plugin=PgLogical(binary=True))
    rig.start(TABLE)
    answer = negotiate(rig.bound).answer
    assert (answer["binary.binary_basetypes"], answer["database_encoding"]) == ("t", "UTF8")
    rig.capture()
    assert rig.log.head().agreement.answer == answer

    real = negotiation.startup.pglogical_parameters
    other_major = {"binary.basetypes_major_version": "906"}
    monkeypatch.setattr(
        negotiation.startup, "pglogical_parameters", lambda *a, **k: real(*a, **k) | other_major
    )
    agreement = negotiate(rig.bound)
    assert (agreement.binary, agreement.notes) == (
        False,
        ("binary is off: the server did not grant it",),
    )
    rig.capture(inserts([1]))
    assert rig.log.head().agreement == agreement


def test_pglogical_shows_queued_entries_and_its_json(make_rig):
    rig = make_rig(plugin=PgLogical(replication_sets=["default", "ddl_sql"]))
    rig.start(f"""
        {TABLE} CREATE SEQUENCE s; SELECT pglogical.create_node('theirs', 'dbname=x');
        SELECT pglogical.replication_set_add_table('default', 't');
        SELECT pglogical.replication_set_add_sequence('default', 's');
    """)
    rig.sql(f"""
        {inserts([1])} SELECT pglogical.synchronize_sequence('s');
        SELECT pglogical.replicate_ddl_command('CREATE VIEW public.v AS SELECT 1');
    """)
    rows = [each for each in inspect.in_plugin_json(rig.bound) if each["action"] == "I"]
    assert (rows[0]["relation"], rows[0]["newtuple"]) == (["public", "t"], {"id": 1, "v": None})
    assert rig.capture().changes == {"public.t": 1}
    shown = {change["operation"]: change.get("content") for change in rig.changes()}
    assert (shown["ddl"], shown["sequence"]["sequence_name"]) == (
        "CREATE VIEW public.v AS SELECT 1",
        "s",
    )


def test_auto_takes_the_stream_where_a_peek_has_no_room(rig, caplog):
    rig.start(TABLE)
    rig.sql(f"""
        DO $$ BEGIN FOR n IN 1..90 LOOP
            INSERT INTO t VALUES (n, repeat('x', 1000000)); COMMIT;
        END LOOP; END $$;
        ALTER DATABASE {rig.name} SET temp_file_limit = '1MB';
    """)
    rig.configure(transport="sql")
    with pytest.raises(PglogicalError, match="could not hold a peek"):
        rig.capture()
    rig.configure(transport="auto")
    assert rig.capture().changes == {"public.t": 90}


@transports
def test_a_row_above_the_limit_stops_its_own_table_only(make_rig, monkeypatch, transport):
    rig = make_rig(sinks=[], transport=transport)
    rig.sync(TABLE + "CREATE TABLE u (id int PRIMARY KEY)")
    monkeypatch.setattr(copy, "MAX_ROW_BYTES", copy.BATCH_BYTES)
    script = "INSERT INTO t VALUES (1, repeat('x', 9000000)), (2, ''); INSERT INTO u VALUES (3)"
    with pytest.raises(PglogicalError, match=r"^public\.t: .*exceeds the limit[^\n]*$"):
        rig.sync(script)
    assert (ids(rig.changes()), rig.confirmed()) == ([2, 3], rig.log.head().end.lsn)
    rig.capture("UPDATE t SET v = 'short'")
    assert rig.snapshot().rows == {"public.t": 2}
