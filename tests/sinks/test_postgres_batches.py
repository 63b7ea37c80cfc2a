"""How rows get into a PostgreSQL sink, and what a writer that lives for long keeps."""

from itertools import chain

import pyarrow as pa
import pytest

from airflow_provider_pglogical.sinks.postgres import copying, pool, rows, staging
from dev.process import wait_for
from tests.kernel.test_conversion import Oracle
from tests.support.writing import Writing

pytestmark = pytest.mark.no_spark

BACKENDS = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'"
NEXT_OID = "SELECT lo_create(0)::bigint"


def test_the_binary_format_stores_what_the_text_says(server):
    own = {
        "uuid": ["00000000-0000-0000-0000-000000000000", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
        "json": ['{"b":1,  "a":"é"}'],
        "jsonb": ['{"a": [1.50, null]}', "1"],
        "pg_lsn": ["0/0", "FFFFFFFF/FFFFFFFF"],
        "varchar(3)": ["", "é "],
        "numeric(20,16)": ["-0.0000000000000001", "99.9999999999999999"],
        "numeric(19)": ["9223372036854775807", "-9223372036854775807"],
    }
    drawn = "bool int2 int4 int8 float4 float8 numeric numeric(9,2) numeric(5,-2) bytea text char(5) date timestamp timestamptz timestamptz(3)"
    with server.connect() as connection:
        oracle = Oracle(connection)
        for kind in (*own, *drawn.split()):
            texts = [None, *(own.get(kind) or oracle.samples(kind, 3)[0]), None]
            connection.execute(f"CREATE TEMP TABLE t (v {kind})")
            (bare,) = connection.execute("SELECT format_type(%s::regtype, -1)", [kind]).fetchone()
            batch = pa.record_batch({"v": [texts[1], *texts]})[1:]
            copying.send(connection, "t", ["v"], copying.as_binary(batch, [bare]))
            query = "SELECT CASE WHEN v IS NOT NULL THEN format('%s', v) END FROM t"
            assert list(chain(*connection.execute(query))) == texts, kind
            connection.execute("DROP TABLE t")


@pytest.mark.parametrize("large", [False, True])
def test_edits_of_any_size_and_any_value_arrive(make_rig, monkeypatch, large):
    if large:
        monkeypatch.setattr(staging, "RESULT_BYTES", 0)
        monkeypatch.setattr(rows, "LISTED_BYTES", 0)
    rig = make_rig(sinks=["postgres"])
    odd = {
        "numeric": ["NaN", "1e-17", "1e19", "-9223372036854775808"],
        "timestamptz": ["infinity", "0044-03-15 BC", "12345-01-01"],
        "date": ["-infinity", "0044-03-15 BC", "12345-01-01"],
    }
    usual = {"numeric": "g", "timestamptz": "now()", "date": "now()"}
    tables = [(f"{kind}{n}", kind, e) for kind in odd for n, e in enumerate(odd[kind])]
    rig.check(
        "".join(
            f"""CREATE TABLE {name} (id int PRIMARY KEY, v {kind}); INSERT INTO {name}
            SELECT g, CASE g WHEN 7 THEN '{value}' ELSE {usual[kind]}::{kind} END
            FROM generate_series(1, 600) g;"""
            for name, kind, value in tables
        )
        + r"""CREATE TABLE keyless AS SELECT g % 3 n, '%s''"\{,}' v FROM generate_series(1, 9) g;
        ALTER TABLE keyless REPLICA IDENTITY FULL"""
    )
    rig.target("INSERT INTO date0 VALUES (601, NULL)")  # which an insert then finds in its way
    rig.check("""
        INSERT INTO date0 VALUES (601, now()); UPDATE numeric0 SET id = -id;
        UPDATE keyless SET v = NULL WHERE n = 1; DELETE FROM keyless WHERE ctid = '(0,2)'
    """)
    assert not rig.target("SELECT FROM pg_tables WHERE tablename ~ '^staging'")


@pytest.mark.parametrize("key", [(1,), ()])
def test_small_batches_need_no_ddl_and_no_new_connection(make_rig, monkeypatch, key):
    writing = Writing(make_rig(sinks=["postgres"]), key)
    rig = writing.rig

    def change(n):
        writing.write(writer, [(1, n, "v")], [(1, n - 1, "v")])

    with writing.open() as writer:
        writing.write(writer, [(1, 0, "v")])
        change(1)
        backends, oid = set(rig.target(BACKENDS)), rig.target(NEXT_OID)[0][0]
        for n in range(2, 12):
            change(n)
        assert rig.target(NEXT_OID) == [(oid + 1,)]
        assert set(rig.target(BACKENDS)) <= backends
        monkeypatch.setattr(pool, "IDLE_SECONDS", 0.5)
        rig.target(f"SELECT pg_terminate_backend(pid, 9000) FROM ({BACKENDS}) ours")
        change(12)
        wait_for(lambda: not rig.target(BACKENDS), "idle connections to close")
        change(13)
    assert writing.committed()[1] == [(1, 13, "v")]
