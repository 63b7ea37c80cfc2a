"""Polars, ClickHouse and Trino's client, which live in a Python of their own that runs this file."""

import os
import pickle
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

PINS = ("polars==2.1.0", "chdb-core==26.9.0", "trino==0.340.0")


def read(engine, folder, questions, *arguments):
    """The rows of each query under its condition. ClickHouse opens only files below `folder`."""
    from dev import environments  # which that other Python lacks

    shared = [f"{name}=={version(name)}" for name in ("pyarrow", "pyiceberg", "deltalake")]
    python = environments.virtualenv(*PINS, *shared) / "bin/python"
    env = {"PATH": os.environ["PATH"], "TZ": "UTC", "AWS_EC2_METADATA_DISABLED": "true"}
    env["POLARS_ICEBERG_PLANNER"] = "pyiceberg"
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "exchange")
        file.write_bytes(pickle.dumps((engine, questions, arguments)))
        subprocess.run([python, "-P", __file__, file], check=True, timeout=300, env=env, cwd=folder)
        return pickle.loads(file.read_bytes())


def filtered(query, where):
    return f"SELECT * FROM ({query}) WHERE {where}" if where else query


def polars(query, where):
    import polars as pl

    frame = eval(query, {"pl": pl})
    return (frame.filter(pl.sql_expr(where)) if where else frame).collect().to_dicts()


def clickhouse(query, where):
    import chdb
    import pyarrow as pa

    stream = chdb.query(filtered(query, where), "ArrowStream").bytes()
    return pa.ipc.open_stream(stream).read_all().to_pylist() if stream else []


def trino(query, where, port):
    from trino.dbapi import connect

    with connect("127.0.0.1", port, user="tests", timezone="UTC") as connection:
        cursor = connection.cursor().execute(filtered(query, where))
        rows, names = cursor.fetchall(), [column.name for column in cursor.description or ()]
        return [dict(zip(names, row, strict=True)) for row in rows]


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    engine, questions, arguments = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps([globals()[engine](*q, *arguments) for q in questions]))
