"""The pipeline and the queries of the manual's page on history, through DuckDB."""

import re
from dataclasses import replace

from tests.support.duck import duckdb_with_iceberg
from tests.test_docs import PAGES, run_samples

PAGE = PAGES["history.md"]


def test_its_queries_give_what_the_source_had(rig):
    declared = run_samples(PAGE)["pipeline"]
    changed_since, as_of = re.findall(r"```sql\n(.*?)```", PAGE.read_text(), re.S)
    sinks = [replace(sink, warehouse=str(rig.folder / "lake")) for sink in declared.sinks]
    rig.configure(tables=declared.tables, sinks=sinks)
    rig.sql("CREATE TABLE customers (id int PRIMARY KEY, email text, city text, last_seen_at date)")
    present_rows = "SELECT id, email, city FROM customers ORDER BY 1"
    rounds = {
        "INSERT INTO customers VALUES (1, 'é@x', 'Graz'), (2, NULL, 'Oslo'), (3, 'c@x', 'Bern')": [1, 2, 3],
        "BEGIN; UPDATE customers SET city = 'Linz' WHERE id = 1; DELETE FROM customers WHERE id = 2; COMMIT": [1, 2],
    }  # fmt: skip
    states, last_seen = {}, "-infinity"
    with duckdb_with_iceberg(rig.folder) as duck:
        for statement, changed in rounds.items():
            rig.sync(statement)
            states[rig.value("SELECT (now() AT TIME ZONE 'UTC') || '+00'")] = rig.query(
                present_rows
            )
            for schema, table in (("raw", "customers"), ("public", "customers_history")):
                location = rig.iceberg(table, schema).metadata_location
                duck.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}")
                duck.execute(
                    f"CREATE OR REPLACE VIEW {schema}.{table} AS FROM iceberg_scan('{location}')"
                )
            rows = duck.execute(
                f"SELECT id FROM ({changed_since}) ORDER BY 1", {"last_seen": last_seen}
            )
            assert [id for (id,) in rows.fetchall()] == changed
            present = "SELECT id, email, city FROM raw.customers WHERE NOT _cdc_deleted ORDER BY 1"
            assert duck.sql(present).fetchall() == rig.query(present_rows)
            greatest = "SELECT max(_cdc_synced_at)::text FROM raw.customers"
            ((last_seen,),) = duck.sql(greatest).fetchall()
        for time, rows in states.items():
            query = f"SELECT id, email, city FROM ({as_of}) ORDER BY 1"
            assert duck.execute(query, {"time": time}).fetchall() == rows
