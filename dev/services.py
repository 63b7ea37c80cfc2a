"""Object storage, a Spark cluster and a Spark Connect server, each on loopback."""

import base64
import contextlib
import email.utils
import hmac
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import httpx
import pyspark
from pyarrow.fs import S3FileSystem

from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.spark.launchers import dependencies, settings
from airflow_provider_pglogical.spark.launchers.installation import Installation
from dev import environments, tools
from dev.process import Guarded, free_port, listening

SPARK_HOME = Path(pyspark.__file__).parent
LOOPBACK = {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_HOME": str(SPARK_HOME)}


@contextlib.contextmanager
def s3(folder: Path) -> Iterator[dict[str, str]]:
    """MinIO with a bucket `lake`. Yields obstore's options."""
    port, secret = free_port(), secrets.token_hex(12)
    env = {"MINIO_ROOT_USER": "tests", "MINIO_ROOT_PASSWORD": secret, "HOME": str(folder)}
    env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "PATH": os.environ["PATH"]}
    program = tools.conda("minio-server") / "bin/minio"
    command = [program, "server", "--address", f"127.0.0.1:{port}", folder / "minio"]
    with contextlib.closing(Guarded(command, folder / "minio.log", env=env)) as server:
        server.wait_for(lambda: listening(port), "MinIO")
        endpoint = f"http://127.0.0.1:{port}"
        place = {
            "endpoint_override": endpoint,
            "region": "us-east-1",
            "allow_bucket_creation": True,
        }
        S3FileSystem(access_key="tests", secret_key=secret, **place).create_dir("lake")
        yield {
            "endpoint": endpoint,
            "region": "us-east-1",
            "access_key_id": "tests",
            "secret_access_key": secret,
        }


@contextlib.contextmanager
def azurite(folder: Path) -> Iterator[str]:
    """Azure's emulator, with a container `lake`. Yields its connection string."""
    port, key = free_port(), secrets.token_bytes(32)
    account_key, endpoint = base64.b64encode(key).decode(), f"http://127.0.0.1:{port}/tests"
    command = [environments.azurite(), "--blobHost", "127.0.0.1", "--blobPort", port]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    env = {"AZURITE_ACCOUNTS": f"tests:{account_key}", "PATH": os.environ["PATH"]}
    with contextlib.closing(Guarded(command, folder / "azurite.log", env=env)) as server:
        server.wait_for(lambda: listening(port), "Azurite", seconds=120)
        # obstore cannot create a container, so this one request is signed by hand.
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        lines = ["PUT", *[""] * 11, *map(":".join, headers.items()), "/tests/tests/lake"]
        signature = hmac.digest(key, "\n".join([*lines, "restype:container"]).encode(), "sha256")
        headers["Authorization"] = f"SharedKey tests:{base64.b64encode(signature).decode()}"
        url = f"{endpoint}/lake?restype=container"
        httpx.put(url, headers=headers, trust_env=False).raise_for_status()
        yield f"AccountName=tests;AccountKey={account_key};BlobEndpoint={endpoint}"


class Cluster(contextlib.ExitStack):
    """A standalone master and two workers."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.port, self._ui = folder, free_port(), free_port()
        self.workers: list[Guarded] = []

    def __enter__(self) -> Self:
        super().__enter__()
        master = self._daemon(
            "master.Master", "master", "--port", self.port, "--webui-port", self._ui
        )
        # It listens before it has its pages.
        master.wait_for(lambda: listening(self._ui) and self._page().is_success, "Spark's master")
        for name in ("worker1", "worker2"):
            options = [
                "--cores",
                1,
                "--memory",
                "2g",
                "--webui-port",
                free_port(),
                "-d",
                self.folder / name,
            ]
            self.workers.append(
                self._daemon("worker.Worker", name, *options, f"spark://127.0.0.1:{self.port}")
            )
        master.wait_for(lambda: self.state()["aliveworkers"] == 2, "Spark's workers")
        return self

    def state(self) -> Any:
        return self._page().json()

    def _page(self) -> httpx.Response:
        return httpx.get(f"http://127.0.0.1:{self._ui}/json/", trust_env=False, timeout=60)

    def _daemon(self, main: str, name: str, *options: object) -> Guarded:
        command = [
            SPARK_HOME / "bin/spark-class",
            f"org.apache.spark.deploy.{main}",
            "--host",
            "127.0.0.1",
        ]
        env = (
            os.environ | LOOPBACK | {"SPARK_DAEMON_JAVA_OPTS": "-Dspark.master.rest.enabled=false"}
        )
        env["SPARK_LOCAL_DIRS"] = str(self.folder / f"scratch-{name}")
        process = Guarded([*command, *options], self.folder / f"{name}.log", env=env)
        return self.enter_context(contextlib.closing(process))


def conf_for(*sinks: Sink) -> dict[str, str]:
    """What a standing Spark needs for these sinks."""
    needs = [sink.spark_requirements(Installation.find().minor) for sink in sinks]
    return settings.merged(
        *(each.conf | {settings.PACKAGES: ",".join(each.packages)} for each in needs),
        {dependencies.IVY_SETTINGS: str(dependencies.OUR_IVY_SETTINGS)},
    )


@contextlib.contextmanager
def spark_connect(folder: Path, conf: Mapping[str, str], python: str = "") -> Iterator[int]:
    """Yields the server's port. By default its Python has only what executors must have."""
    port = free_port()
    conf = {
        **conf,
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": "2g",
        "spark.ui.enabled": "false",
        "spark.log.level": "WARN",
    }
    command = [SPARK_HOME / "bin/spark-submit", "--master", "local[2]"]
    command += [part for key, value in conf.items() for part in ("--conf", f"{key}={value}")]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    env = os.environ | LOOPBACK | {"PYSPARK_PYTHON": python or str(environments.executor_python())}
    with contextlib.closing(Guarded(command, folder / "connect.log", env=env)) as server:
        server.wait_for(lambda: listening(port), "Spark Connect", seconds=180)
        yield port
