"""A throwaway PostgreSQL server on loopback."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import psycopg

from dev import tools
from dev.process import Guarded, free_port

USER = "nobody" if tools.ROOT else ""
PINNED = (
    "-c DateStyle=ISO -c TimeZone=UTC -c IntervalStyle=postgres -c extra_float_digits=3"
    " -c bytea_output=hex -c statement_timeout=300s"
)
SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "wal_level": "logical",
    "fsync": "off",
    "max_prepared_transactions": 10,
    "max_replication_slots": 20,
    "max_wal_size": "4GB",
}


class Server:
    def __init__(
        self, programs: Path | None = None, *, copy_of: "Server | None" = None, **settings: object
    ) -> None:
        self.programs = programs or tools.postgres_bin()
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="pglogical-pg-")), free_port()
        self.data, self.settings = self.folder / "data", SETTINGS | settings
        self._process: Guarded | None = None
        if USER:
            shutil.chown(self.folder, USER)
        if copy_of:
            self.run("pg_basebackup", "-D", self.data, "-c", "fast", "-N", "-d", copy_of.uri())
        else:
            options = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
            self.run("initdb", "-D", self.data, *options)
        if "output_plugin_libraries" in (self.data / "postgresql.conf").read_text():
            self.settings.setdefault("output_plugin_libraries", "pgoutput,pglogical_output")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        # Where the disk is told of every freed block, one thread takes minutes over many databases.
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(shutil.rmtree, (self.data / "base").glob("*")))
        shutil.rmtree(self.folder)

    def start(self) -> None:
        with (self.data / "postgresql.conf").open("a") as conf:
            conf.writelines(f"{key} = '{value}'\n" for key, value in self.settings.items())
        command = [self.programs / "postgres", "-D", self.data, "-p", self.port]
        self._process = Guarded(command, self.folder / "log", user=USER, stop=signal.SIGQUIT)
        self._process.wait_for(self._answers, "PostgreSQL")

    def stop(self) -> None:
        """As in a crash: there is no checkpoint."""
        if self._process:
            self._process.close()
            self._process = None

    def run(self, program: str, *arguments: object) -> str:
        command = [str(self.programs / program), *map(str, arguments)]
        options: dict[str, Any] = {
            "user": USER or None,
            "cwd": self.folder,
            "env": os.environ | {"HOME": "/"},
        }
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stderr}")
        return str(done.stdout)

    def uri(self, database: str = "postgres", user: str = "postgres") -> str:
        return f"postgres://{user}@127.0.0.1:{self.port}/{database}"

    def connect(self, database: str = "postgres", **options: Any) -> psycopg.Connection[Any]:
        defaults: dict[str, Any] = {
            "autocommit": True,
            "options": PINNED,
            "client_encoding": "UTF8",
        }
        return psycopg.connect(self.uri(database), **defaults | options)

    def query(self, text: str, *values: object, database: str = "postgres") -> Any:
        """The rows, or None for a statement that returns none."""
        with self.connect(database) as connection:
            cursor = connection.execute(text, values or None)
            return cursor.fetchall() if cursor.description is not None else None

    def script(self, text: str, database: str = "postgres") -> None:
        """Statements one by one, as psql runs them."""
        command = [str(self.programs / "psql"), "-Xq", "-v", "ON_ERROR_STOP=1", self.uri(database)]
        environment = os.environ | {"PGCLIENTENCODING": "UTF8"}
        done = subprocess.run(
            command, input=text.encode(), capture_output=True, env=environment, timeout=1800
        )
        if done.returncode:
            raise RuntimeError(done.stderr.decode(errors="replace"))

    @contextlib.contextmanager
    def pgbench(self, database: str, *options: object) -> Iterator[Guarded]:
        """Writes in the background, for as long as the block lasts."""
        command = [self.programs / "pgbench", "-n", "-T", 3600, *options, self.uri(database)]
        with contextlib.closing(Guarded(command, self.folder / "pgbench.log")) as process:
            yield process

    def _answers(self) -> bool:
        with contextlib.suppress(psycopg.OperationalError):
            return bool(self.query("SELECT true"))
        return False
