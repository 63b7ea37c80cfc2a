"""Start a job with `spark-submit`, through the Spark provider's hook."""

import contextlib
import logging
import os
import re
import sys
from collections import deque
from collections.abc import Container, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from airflow.providers.apache.spark.hooks.spark_submit import SparkSubmitHook
from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowException

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import ConfigurationError, TransientError
from airflow_provider_pglogical.plan.job_specs import SECRETS_CONF, SECRETS_VARIABLE, Secrets
from airflow_provider_pglogical.sinks.iceberg import jars
from airflow_provider_pglogical.spark.launchers import dependencies, kubernetes, leftovers, settings
from airflow_provider_pglogical.spark.launchers.installation import Installation

logger = logging.getLogger(__name__)

_PYTHON, _DRIVER_PYTHON = "spark.pyspark.python", "spark.pyspark.driver.python"
_LOCAL = {
    "spark.driver.memory": "2g",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    _PYTHON: sys.executable,
}
_QUICK_COMPILER = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=128m"
# A job's description and logins last only until spark-submit returns.
_WAITING = {
    "spark.kubernetes.submission.waitAppCompletion": "true",
    "spark.yarn.submit.waitAppCompletion": "true",
}


class SubmitHook(SparkSubmitHook):
    """The Spark provider's hook, which picks the job's own lines out of Spark's output.

    It takes its connection ready-made, since the provider would fall back to YARN without one. The
    two private methods that it overrides are pinned by `tests/test_private_apis.py`.
    """

    # Unlike a hook's usual logger, this one obeys the level that the commands set.
    log = logging.getLogger("airflow.spark_submit")  # type: ignore[assignment]

    def __init__(self, connection: Connection, command: list[str], **arguments: Any) -> None:
        self._given, self._command = connection, command
        self.tail: deque[str] = deque(maxlen=30)
        self.needs_jars = False
        super().__init__(conn_id=connection.conn_id, **arguments)

    def get_connection(self, conn_id: str) -> Connection:  # type: ignore[override]
        return self._given

    def _get_spark_binary_path(self) -> list[str]:
        return [*self._command]

    def _process_spark_submit_log(self, itr: Iterator[Any]) -> None:
        def noted(lines: Iterator[str]) -> Iterator[str]:
            for line in lines:
                if ours := re.match(r"pglogical: (INFO|WARNING|ERROR) (.*)", line):
                    logger.log(logging.getLevelNamesMapping()[ours[1]], "%s", ours[2].rstrip())
                    self.needs_jars |= ours[2] == jars.STARTING_AGAIN
                    continue
                if not line.lstrip().startswith("at "):
                    self.tail.append(line.rstrip())
                yield line

        super()._process_spark_submit_log(noted(itr))


class SubmitLauncher:
    """Runs each job in a `spark-submit` of its own. Without a connection, that is local."""

    def __init__(self, pipeline: Pipeline, connection: Connection | None) -> None:
        self._pipeline = pipeline
        self._connection = connection or Connection(
            conn_id="local", conn_type="spark", host="local[*]"
        )
        self._hook: SubmitHook | None = None

    @property
    def remote(self) -> bool:
        return not self._master.startswith("local")

    def check(self) -> None:
        self._check_spark()
        problems = []
        for sink in self._pipeline.sinks:
            try:
                settings.of_sink(self._pipeline, sink, self._spark.minor)
            except ConfigurationError as error:
                problems.append(str(error))
        if problems:
            raise ConfigurationError("\n".join(problems))

    def launch(self, job_uri: str, secrets: Secrets, sink: Sink | None) -> None:
        self._check_spark()
        text = serialization.dumps(secrets).decode()
        needs = settings.of_sink(self._pipeline, sink, self._spark.minor)
        unlikely_to_need = sink and sink.can_do_without_jars(self._pipeline.entries)
        if needs.get(settings.PACKAGES) and unlikely_to_need and not self.remote:
            with contextlib.suppress(jars.JarsNeeded):
                return self._submit(job_uri, text, {jars.WITHHELD: "true"})
        return self._submit(job_uri, text, needs)

    def kill(self) -> None:
        if self._hook:
            self._hook.on_kill()

    def clean_up_after(self, abandoned: Container[str]) -> None:
        """Remove what the jobs of these folders left in the cluster."""
        if self._in_a_pod:
            kubernetes.Namespace(self._master, self.conf({})).remove_unused(abandoned)

    def _check_spark(self) -> None:
        dependencies.check_java()
        self._spark.check()
        if self._master.startswith("k8s"):
            kubernetes.check()
        if self._master.startswith("spark://") and not self._client_mode:
            raise ConfigurationError(
                "A standalone cluster cannot run Python in cluster mode. Take deploy-mode out of "
                f"connection {self._connection.conn_id!r}."
            )

    def _submit(self, job_uri: str, secrets: str, needs: dict[str, str]) -> None:
        conf = self.conf(needs)
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(leftovers.job_folder())
            script, environment = str(dependencies.MAIN), self._environment()
            if self._in_a_pod:
                script, namespace = kubernetes.SCRIPT, kubernetes.Namespace(self._master, conf)
                own = stack.enter_context(namespace.mounted(secrets, folder))
            elif self._uses_own_environment:
                script, own = str(dependencies.LOCAL_MAIN), {}
            else:
                own = {settings.PY_FILES: str(dependencies.zipped(folder))}
            if self._client_mode:
                environment[SECRETS_VARIABLE] = secrets
            elif not self._in_a_pod:
                own[SECRETS_CONF] = secrets
            # Settings go in a file that only this user can read: arguments are visible to all.
            file = folder / "spark.properties"
            settings.write_properties(file, settings.merged(conf, own, _WAITING))
            # Spark 4 can read the spark-defaults.conf that its own scripts choose beside that file.
            flags = ["--load-spark-defaults"] if self._spark.version >= (4, 0) else []
            self._hook = SubmitHook(
                self._connection,
                [self._spark.program, *flags],
                name=f"pglogical-{self._pipeline.name}".replace("_", "-"),
                properties_file=str(file),
                application_args=[job_uri],
            )
            _run(self._hook, script, environment)

    def conf(self, needs: dict[str, str]) -> dict[str, str]:
        """A job's settings. The pipeline's win over ours, and ours over the cluster's."""
        ours = settings.USUAL | ({} if self.remote else _LOCAL) | needs
        if self._client_mode:
            ours[_DRIVER_PYTHON] = sys.executable
            # In cluster mode the driver may resolve packages too, on a node that lacks our file.
            if dependencies.IVY_SETTINGS not in self._users_conf:
                ours[dependencies.IVY_SETTINGS] = str(dependencies.OUR_IVY_SETTINGS)
        elif self._master.startswith("k8s") and "spark.jars.ivy" not in self._users_conf:
            ours["spark.jars.ivy"] = "/tmp/.ivy"  # the user of Spark's images has no home
        if self._uses_own_environment:
            ours["spark.python.daemon.module"] = "airflow_provider_pglogical.spark.local"
            # A batch job minds no pauses. But a JVM that is told two collectors does not start.
            if not settings.names_a_collector(self._users_conf, os.environ):
                # Without JARs, Java only passes bytes on, which never repays its slow compiler.
                quick = "" if needs.get(settings.PACKAGES) else f" {_QUICK_COMPILER}"
                ours["spark.driver.defaultJavaOptions"] = f"-XX:+UseParallelGC{quick}"
        users = settings.of_user(self._pipeline)
        if namespace := self._connection.extra_dejson.get("namespace"):
            users["spark.kubernetes.namespace"] = namespace  # as the hook has it
        return settings.merged(self._spark.defaults, ours, users)

    def _environment(self) -> dict[str, str]:
        """The variables of `spark-submit`. They leave out Airflow's connections and keys."""
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("AIRFLOW_CONN", "AIRFLOW__"))
        }
        ours = {} if self.remote else {"SPARK_LOCAL_IP": "127.0.0.1"}
        if self._spark.home.name == "pyspark":  # or pip's script would ask some Python for it
            ours["SPARK_HOME"] = str(self._spark.home)
        if ivy_home := self._users_conf.get("spark.jars.ivy"):
            ours["PGLOGICAL_IVY_HOME"] = str(Path(ivy_home).absolute())  # for our Ivy settings
        if self._in_a_pod:
            for name in ("PYSPARK_PYTHON", "PYSPARK_DRIVER_PYTHON"):  # paths on this machine
                inherited.pop(name, None)
        return ours | inherited

    @cached_property
    def _master(self) -> str:
        host, port = self._connection.host or "", self._connection.port
        if self._connection.conn_type != "spark" or (port and "://" not in host):
            host = f"{self._connection.conn_type}://{host}"
        return f"{host}:{port}" if port else host

    @cached_property
    def _spark(self) -> Installation:
        return Installation.find(self._connection.extra_dejson.get("spark-binary", "spark-submit"))

    @cached_property
    def _users_conf(self) -> dict[str, str]:
        """The user's settings, from wherever Spark takes them."""
        return self._spark.defaults | {**self._pipeline.spark.conf}

    @cached_property
    def _uses_own_environment(self) -> bool:
        """Whether Spark and all its Python processes come from this environment."""
        chosen = {*os.environ, *self._pipeline.spark.conf}
        return (
            not self.remote
            and not self._connection.extra_dejson
            and chosen.isdisjoint({"SPARK_HOME", "SPARK_CONF_DIR", _PYTHON, _DRIVER_PYTHON})
            and self._spark.is_ours
        )

    @property
    def _in_a_pod(self) -> bool:
        return self._master.startswith("k8s") and not self._client_mode

    @property
    def _client_mode(self) -> bool:
        mode = self._connection.extra_dejson.get("deploy-mode")
        return (mode or self._users_conf.get("spark.submit.deployMode", "client")) == "client"


def _run(hook: SubmitHook, script: str, environment: dict[str, str]) -> None:
    logger.info("Starting Spark")
    try:
        hook.submit(script, env=environment)
    except AirflowException:
        if hook.needs_jars:
            raise jars.JarsNeeded from None
        raise TransientError(
            "spark-submit failed. Mend what the end of its output shows, and retry:\n"
            + "\n".join(hook.tail)
        ) from None
    except BaseException:
        hook.on_kill()
        raise
