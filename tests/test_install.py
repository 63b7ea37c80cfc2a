"""The README and the PostgreSQL page, followed in a clean environment and on a new server."""

import os
import re
import shutil
import subprocess
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
from deltalake import DeltaTable

from dev import environments, standalone
from dev.lake import iceberg_table
from dev.postgres import Server
from tests.support import oracle

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]
ROOT = Path(__file__).parents[1]
SHOP = """
    CREATE SCHEMA billing;
    CREATE TABLE orders (id int PRIMARY KEY, note text); INSERT INTO orders VALUES (1, 'first');
    CREATE TABLE billing.invoices (id int PRIMARY KEY); CREATE TABLE events (note text);
"""


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def install(home, tool, origin, python, pins, *more):
    """With the versions that users get, not those pinned for development."""
    run(environments.python(python), "-m", "venv", home)
    package = f"airflow-provider-pglogical @ git+{ROOT.as_uri()}"
    if origin == "wheel":
        run(environments.UV, "build", "--system-certs", "--wheel", "--out-dir", home / "dist", ROOT)
        (package,) = home.glob("dist/*.whl")
    arguments = [package, *more]
    arguments += ["--constraint", ROOT / f"tests/pins/airflow-{pins}.txt"] if pins else []
    if tool == "pip":
        run(home / "bin/python", "-m", "pip", "install", *arguments)
    else:
        environments.pip_install("--python", home / "bin/python", *arguments)
    folders = home.glob("lib/*/site-packages/pyspark*-info")
    return {PathDistribution(folder).version for folder in folders}


def as_the_manual_says():
    """The arguments of its command for Airflow's constraints, apart from the file's address."""
    (command,) = (each for each in samples("docs/deployment.md", "sh") if "--constraint" in each)
    return command.partition("--constraint")[0].replace("\\", "").split()[3:]


AIRFLOW_3_2 = environments.OLDEST_AIRFLOW
# Each with the versions of pyspark and pyspark-client that it must lead to, if it says which.
INSTALLS = {
    "pip": (("pip", "wheel", "3.11", None), None),
    "git": (("uv", "git", "3.13", None), None),
    "airflow-3.3": (("uv", "wheel", "3.12", "3.3", *as_the_manual_says()), {"4.2.0"}),
    "airflow-3.2": (("uv", "git", "3.13", "3.2", *AIRFLOW_3_2, "pyspark==4.1.1"), {"4.1.1"}),
    "two-pysparks": (("uv", "wheel", "3.11", "3.2", *AIRFLOW_3_2, "pyspark==4.2.0"), {"4.1.1", "4.2.0"}),
    "spark-4.0": (("uv", "wheel", "3.12", None, "pyspark==4.0.4", "pyspark-client==4.0.4"), {"4.0.4"}),
}  # fmt: skip
SINKS = """
import dataclasses
from airflow_provider_pglogical import DeltaSink, PostgresSink
from shop_cdc import pipeline as shop
pipeline = dataclasses.replace(shop, sinks=[DeltaSink(warehouse="{}"), PostgresSink(conn_id="copy")])
del shop
"""


@pytest.mark.parametrize("name", INSTALLS)
def test_from_the_install_to_a_dag_run(tmp_path, name):
    how, expected = INSTALLS[name]
    pysparks = install(tmp_path / "venv", *how)
    assert pysparks == expected if expected else len(pysparks) == 1
    dags = tmp_path / "dags"
    env = os.environ | standalone.environment(tmp_path / "airflow", dags)
    env["PATH"] = os.pathsep.join([str(tmp_path / "venv/bin"), os.defpath, *_java()])
    for variable in ("PYTHONPATH", "PYSPARK_PYTHON", "SPARK_LOCAL_IP"):
        env.pop(variable, None)
    dags.mkdir()
    (dags / "shop_cdc.py").write_text(
        samples("README.md", "python")[0].replace("/data/", f"{tmp_path}/data/")
    )

    with Server(wal_level="replica") as server:
        del server.settings["wal_level"]
        server.query("CREATE DATABASE shop")
        server.script(SHOP + "".join(samples("docs/postgresql.md", "sql")[:3]), "shop")
        server.stop()
        server.start()

        def shell(script):
            here = script.replace("db.example.com", f"127.0.0.1:{server.port}")
            return run("sh", "-ec", here.replace("pip install .", ""), env=env, cwd=dags)

        def assert_equal():
            with server.connect("shop") as source:
                for table in (("public", "orders"), ("billing", "invoices")):
                    rows = iceberg_table(Path(tmp_path, "data/lake", *table)).scan().to_arrow()
                    oracle.assert_lake_equal(source, rows, table)

        output = shell("".join(samples("README.md", "sh")[1:]))
        assert "is ready" in output
        assert output.count(" current") == 2
        assert_equal()
        server.script("UPDATE orders SET id = 2; INSERT INTO billing.invoices VALUES (1)", "shop")
        shell("airflow dags test shop_cdc")
        assert_equal()
        if name in ("pip", "airflow-3.3", "airflow-3.2"):
            server.query("CREATE DATABASE copy")
            (dags / "others.py").write_text(SINKS.format(tmp_path / "delta"))
            env["AIRFLOW_CONN_COPY"] = server.uri("copy")
            shell("airflow pglogical sync others.py")
            with server.connect("shop") as source, server.connect("copy") as copy:
                oracle.assert_postgres_equal(source, copy, ("public", "orders"))
                rows = DeltaTable(tmp_path / "delta/public/orders").to_pyarrow_table(
                    engine="datafusion"
                )
                oracle.assert_lake_equal(source, rows, ("public", "orders"))
    shutil.rmtree(tmp_path / "venv")


def _java():
    return [str(Path(java).parent) for java in filter(None, [shutil.which("java")])]
