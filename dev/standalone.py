"""A throwaway Airflow home, and `airflow standalone` on loopback."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path
from typing import Any, Self

import httpx

from dev.postgres import Server
from dev.process import Guarded, free_port

DAGS = Path(__file__).parents[1] / "dags"


def environment(home: Path, dags: Path = DAGS) -> dict[str, str]:
    return {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }


class Standalone:
    """Its metadata is in PostgreSQL, since SQLite cannot start a backfill beside other runs."""

    def __init__(self, env: dict[str, str], server: Server) -> None:
        port, self.home = free_port(), Path(env["AIRFLOW_HOME"])
        server.query(f"CREATE DATABASE airflow_{port}")
        # Under psycopg 3, the query behind Airflow's asset graph fails: `jsonb #> varchar`.
        metadata = server.uri(f"airflow_{port}").replace("postgres://", "postgresql+psycopg2://")
        self.url = f"http://127.0.0.1:{port}"
        self.env = env | {
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": metadata,
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(port),
            "AIRFLOW__API__BASE_URL": self.url,
            "AIRFLOW__CORE__PARALLELISM": "6",
            # A busy machine takes long over the API's first answer to a task.
            "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "120",
            "PATH": os.pathsep.join([str(self._wrapper(env["PATH"])), env["PATH"]]),
        }
        self.client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    def __enter__(self) -> Self:
        command = [shutil.which("airflow", path=self.env["PATH"]), "standalone"]
        self._process = Guarded(
            command, self.home / "standalone.log", env=self.env, stop=signal.SIGINT
        )
        self._process.wait_for(self._healthy, "Airflow", seconds=240)
        passwords = self.home / "simple_auth_manager_passwords.json.generated"
        self.passwords: dict[str, str] = json.loads(passwords.read_text())
        self.token = self.log_in("admin")
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()
        self._process.close()

    def log_in(self, user: str) -> str:
        login = {"username": user, "password": self.passwords[user]}
        answer = self.client.post("/auth/token", json=login)
        return str(answer.raise_for_status().json()["access_token"])

    def api(self, method: str, path: str, **body: object) -> Any:
        headers = {"Authorization": f"Bearer {self.token}"}
        answer = self.client.request(method, f"/api/v2{path}", json=body or None, headers=headers)
        if answer.is_error:
            raise RuntimeError(f"{method} {path}: {answer.status_code} {answer.text}")
        return answer.json()

    def unpause(self, dag_id: str) -> None:
        def parsed() -> bool:
            return dag_id in {dag["dag_id"] for dag in self.api("GET", "/dags")["dags"]}

        self._process.wait_for(parsed, f"DAG {dag_id}", seconds=180)
        self.api("PATCH", f"/dags/{dag_id}", is_paused=False)

    def _healthy(self) -> bool:
        with contextlib.suppress(httpx.TransportError):
            parts = self.client.get("/api/v2/monitor/health").json()
            return all(parts[name]["status"] == "healthy" for name in ("scheduler", "triggerer"))
        return False

    def _wrapper(self, path: str) -> Path:
        """The scheduler's and the triggerer's log servers would listen on every interface."""
        real, wrapper = shutil.which("airflow", path=path), self.home / "bin/airflow"
        assert real
        wrapper.parent.mkdir(parents=True, exist_ok=True)
        wrapper.write_text(
            '#!/bin/sh\ncase "$1" in scheduler|triggerer) set -- "$@" --skip-serve-logs;; esac\n'
            f'exec {shlex.quote(real)} "$@"\n'
        )
        wrapper.chmod(0o755)
        return wrapper.parent
