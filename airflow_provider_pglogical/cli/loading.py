"""Find the pipeline that a command names, and its connections."""

import contextlib
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from airflow.models.connection import Connection
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.validation import require_trimmed
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.hooks.connections import AirflowConnections


class CommandConnections(AirflowConnections):
    """Airflow's connections, for a command.

    Outside a task, hooks see the environment but not the metadata database, so this adds that.
    """

    def find(self, conn_id: str) -> Any:
        connection = super().find(conn_id)
        with contextlib.suppress(AirflowNotFoundException):
            connection = connection or Connection.get_connection_from_secrets(conn_id)
        return connection


def load_pipeline(argument: str) -> Pipeline:
    require_trimmed("FILE", argument)
    file, _, variable = argument.rpartition(":")
    if not (file and variable.isidentifier()):
        file, variable = argument, ""
    variables = _run(Path(file))
    declared = {name: value for name, value in variables.items() if isinstance(value, Pipeline)}
    if variable in declared:
        return declared[variable]
    tasks = [task for dag in variables.values() if isinstance(dag, DAG) for task in dag.tasks]
    pipelines: list[Any] = [*declared.values()] or [
        getattr(task, "pipeline", None) for task in tasks
    ]
    distinct = list({id(each): each for each in pipelines if isinstance(each, Pipeline)}.values())
    if len(distinct) == 1 and not variable:
        return distinct[0]
    if not declared:
        raise ConfigurationError(
            f"{file} has no Pipeline in a variable. Add: pipeline = Pipeline(...)"
        )
    raise ConfigurationError(
        f"{file} has the pipelines {', '.join(declared)}. "
        f"Pick one, as in {file}:{next(iter(declared))}"
    )


def _run(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise ConfigurationError(
            f"There is no file {file}. Name a Python file that has a Pipeline."
        )
    sys.path.append(str(file.resolve().parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return runpy.run_path(str(file))
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)
        ]
        place = f"{file}, line {lines[-1]}" if lines else str(file)
        kind = "" if isinstance(error, ConfigurationError) else f"{type(error).__name__}: "
        raise ConfigurationError(f"{place}: {kind}{error}") from error
