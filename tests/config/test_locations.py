"""Paths and URIs, as people type and paste them."""

from dataclasses import replace

import pytest

from airflow_provider_pglogical import DeltaSink, IcebergSink, PglogicalError, Pipeline
from airflow_provider_pglogical.cli.loading import load_pipeline
from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.log import envelope

PIPELINE = Pipeline(name="shop", conn_id="db", tables=["orders"], log_uri="/log")
REST = {"type": "rest", "uri": "https://catalog.example.com"}


def declared_again(declaration):
    """A declaration is checked anew whenever it is copied, or read from the log."""
    return replace(replace(declaration))


PLACES = {
    "log": lambda text: declared_again(replace(PIPELINE, log_uri=text)).log_uri,
    "delta": lambda text: declared_again(DeltaSink(warehouse=text)).location,
    "iceberg": lambda text: declared_again(IcebergSink(warehouse=text)).location,
    "catalog": lambda text: (
        declared_again(IcebergSink(catalog=REST | {"warehouse": text})).location
    ),
}
each_place = pytest.mark.parametrize("declare", PLACES.values(), ids=PLACES)


@each_place
def test_a_file_uri_is_decoded_once(declare):
    for text, path in {
        "file:///my%20log": "/my log",
        "file:/caf%C3%A9": "/café",
        "file://localhost/my%20log": "/my log",
        "file:///my log": "/my log",
        "file:///my%2520log": "/my%20log",
        "file:///no%231": "/no#1",
        "file:///100%": "/100%",
        "/my%20log": "/my%20log",
    }.items():
        assert local_path(declare(text)) == path
    assert declare("file:///my%20log") == "file:///my log"  # which remote Spark is allowed
    with pytest.raises(PglogicalError, match="not UTF-8"):
        declare("file:///caf%E9")


@each_place
def test_a_blank_at_one_end_or_a_line_break_is_refused(declare):
    ends = [" ", "\n", "\r\n", "\t", "\u00a0", "\u200b", " /", "/ "]
    texts = [start + end for start in ("/data", "file:///data", "s3://b/data") for end in ends]
    for text in (*texts, " /data", "\ufeff/data", "/da\nta", "file:///data%20", "file:///a%00b"):
        with pytest.raises(PglogicalError, match="a line break, or a blank at one end"):
            declare(text)


def test_so_is_one_in_a_catalogs_address_or_a_commands_file():
    with pytest.raises(PglogicalError, match="a line break, or a blank at one end"):
        load_pipeline("shop.py\r")
    with pytest.raises(PglogicalError, match="a line break, or a blank at one end"):
        IcebergSink(catalog=REST | {"uri": "https://catalog.example.com\n"})


@each_place
@pytest.mark.parametrize("name", ["my%20log", "log "])
def test_a_folder_that_an_earlier_release_made_stays_in_use(tmp_path, declare, name):
    (tmp_path / name).mkdir()
    (tmp_path / "my log").mkdir()
    assert declare(f"file://{tmp_path}/{name}") == f"file://{tmp_path}/{name}"


def test_a_stored_declaration_that_is_refused_now_gives_way(rig):
    rig.start("CREATE TABLE t (id int PRIMARY KEY)")
    path = max(rig.log.list("declarations"))
    body = envelope.unseal(rig.log.store.get(path), path).body
    body["declaration"]["sinks"][0]["warehouse"] += "\n"
    rig.log.put(path, body)
    assert rig.capture("INSERT INTO t VALUES (1)").changes == {"public.t": 1}


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["arrow", "spark"])
def test_a_log_and_lakes_in_a_folder_with_a_space(rig, writer):
    rig.folder /= "my data"
    uri = rig.folder.as_uri()
    sinks = [
        IcebergSink(warehouse=f"{uri}/lake", writer=writer),
        DeltaSink(warehouse=f"{uri}/delta"),
    ]
    rig.configure(log_uri=f"{uri}/log", sinks=sinks[: 1 + (writer == "spark")], compact_every=1)
    rig.check("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    rig.check("UPDATE t SET id = 3 WHERE id = 1")
    assert [folder.name for folder in rig.folder.parent.iterdir()] == ["my data"]
