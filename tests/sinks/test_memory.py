"""Inputs whose cost could grow much faster than their size. The command's heap is the default."""

import subprocess
import tracemalloc

import pyarrow as pa
import pytest

from airflow_provider_pglogical import Table
from airflow_provider_pglogical.kernel.values import lake_types
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.protocol import oids
from tests.support.airflow import environment, write_file


def sync_command(rig):
    command = ["airflow", "pglogical", "sync", write_file(rig, rig.folder)]
    subprocess.run(command, env=environment(rig), check=True, timeout=1100)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("sink", ["iceberg", "iceberg-sql"])
def test_the_manuals_partitioning_on_three_years_of_rows(make_rig, sink):
    table = Table(
        "orders",
        partition_by=["day(created_at)", "bucket(16, customer_id)"],
        properties={"write.merge.mode": "copy-on-write"},
    )
    rig = make_rig(sinks=[sink], tables=[table])
    rig.sql("""
        CREATE TABLE orders (id int PRIMARY KEY, customer_id int, created_at timestamptz);
        INSERT INTO orders SELECT g, g * 7 % 5000, '2020-01-01'::timestamptz + g * interval '473 s'
        FROM generate_series(1, 200000) g
    """)
    sync_command(rig)
    summary = rig.iceberg("orders").current_snapshot().summary
    assert int(summary["total-records"]) == 200_000
    assert int(summary["total-data-files"]) > 17_000


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("last", ["n = 1", "id = 2"])
def test_a_large_value_that_is_updated_often_and_then_left_unchanged(make_rig, last):
    rig = make_rig(sinks=["iceberg", "postgres"])
    rig.sync("""
        CREATE TABLE t (id int PRIMARY KEY, n int, big text); INSERT INTO t VALUES (1, 0, '');
    """)
    rig.sql(f"""
        DO $$ BEGIN FOR i IN 1..3000 LOOP
            UPDATE t SET big = repeat(md5(i::text), 18750); COMMIT;
        END LOOP; END $$;
        UPDATE t SET {last};
    """)
    sync_command(rig)
    rig.assert_equal()


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("sink", ["iceberg", "postgres", "delta"])
def test_rows_near_the_limit_are_applied_in_the_default_heap(make_rig, sink):
    rig = make_rig(sinks=[sink])
    rig.sync("".join(f"CREATE TABLE {t} (id int PRIMARY KEY, n int, big text);" for t in "abc"))
    rig.sql("""
        INSERT INTO a VALUES (1, 0, repeat(md5(''), 200000000 / 32));
        INSERT INTO b SELECT g, 0, repeat(md5(g::text), 50000000 / 32) FROM generate_series(1, 3) g;
        INSERT INTO c TABLE b;
    """)
    for change in ("n = 1", "id = -id"):  # beside its insert, and then beside its stored row
        rig.sql("".join(f"UPDATE {table} SET {change};" for table in "abc"))
        sync_command(rig)
    rig.assert_equal()


def test_a_long_quoted_array_element_takes_a_few_times_its_size():
    element = b"a b," * (4 << 20)
    text = pa.array([b'{"' + element + b'"}'], pa.large_binary())
    column = Column(1, "a", 0, "text[]", oids.TEXT, -1, is_array=True)
    tracemalloc.start()
    values, _ = lake_types.typed(text, "array<string>", column)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert values.to_pylist() == [[element.decode()]]
    assert peak < 6 * len(element)
