"""Each guide of the manual opens with an example, which is run here on a shop."""

import json
import re
import runpy
import shlex

import pytest

from tests.support.airflow import dags_of
from tests.support.duck import duckdb_with_iceberg
from tests.test_docs import PAGES

README = PAGES["README.md"].read_text()
GUIDES = re.findall(r"\]\(docs/([\w-]+\.md)\)", re.search(r"\| To \|.*?\n\n", README, re.S)[0])
SHOP = """
    CREATE SCHEMA billing; CREATE SCHEMA tenant_1;
    CREATE TABLE customers (id int PRIMARY KEY, email text, ssn text, last_seen_at date);
    CREATE TABLE orders (id int PRIMARY KEY, customer_id int, total numeric, created_at timestamptz);
    CREATE TABLE events (id int PRIMARY KEY); CREATE TABLE salaries (id int PRIMARY KEY);
    CREATE TABLE billing.invoices (id int PRIMARY KEY); CREATE TABLE tenant_1.orders (LIKE orders INCLUDING ALL);
    INSERT INTO customers VALUES (1, 'a@x', '1'), (7, 'b@x', '2'); INSERT INTO events VALUES (1);
    INSERT INTO orders VALUES (1, 1, 1.5, now()), (1001, 1, 2, now()); INSERT INTO tenant_1.orders TABLE orders;
"""
# What has happened before a page's command, and what that then says.
COMMANDS = {
    "postgresql.md": ("", "Pipeline shop is ready."),
    "on-call.md": ("", " current"),
    "backfills.md": ("", "public.orders: "),
    "erasure.md": ("DELETE FROM customers WHERE id = 7", "public.customers in the log: 2 stored rows."),
    "upgrades.md": ("SELECT pg_drop_replication_slot('shop')", "Writes may resume"),
}  # fmt: skip


@pytest.fixture
def rig(make_rig):
    rig = make_rig(sinks=["postgres"])
    rig.sql(SHOP)
    rig.uris |= dict.fromkeys(["shop_db", "saas_eu_db"], rig.uris["source"])
    rig.uris |= {"warehouse": rig.uris["target"]}
    rig.uris |= dict.fromkeys(["pii_key", "lake_s3"], json.dumps({"password": "a key"}))
    return rig


def opening(name):
    """The language and the text of the sample before a page's first section."""
    return re.search(
        r"```(\w+)\n(.*?)```", PAGES[name].read_text().split("\n## ")[0], re.S
    ).groups()


def local(rig, text):
    return text.replace("/data/", f"{rig.folder}/").replace("s3://", f"file://{rig.folder}/")


def declare(dags, text):
    """Make a sample's pipeline the rig's, and return its file."""
    (file := dags.folder / "shop_cdc.py").write_text(local(dags.rig, text))
    dags.rig.pipeline = runpy.run_path(str(file))["pipeline"]
    return file


@pytest.mark.parametrize("name", GUIDES)
def test_a_guide_opens_with_an_example_that_works(rig, dags, run, name):
    language, sample = opening(name)
    file = declare(dags, sample if language == "python" else opening("sinks.md")[1])
    if "with DAG(" in sample:
        (dag,) = dags_of(file)
        dags.run(dag=dag)
    else:
        run("sync")
    if name in COMMANDS:
        rig.sql(COMMANDS[name][0])
        (words,) = map(shlex.split, re.findall(r"airflow pglogical (.*)", sample))
        output = run(words[0], *words[2:], status=int("\nerror: " in sample))
        assert COMMANDS[name][1] in output.out + output.err
    elif "iceberg_scan" in sample:
        with duckdb_with_iceberg(rig.folder) as duck:
            assert duck.execute(local(rig, sample)).fetchall() == [(2,)]
    elif language == "sql":
        rig.sql(sample)
    if rig.pipeline.sinks:
        assert ", equal at " in run("verify").err
