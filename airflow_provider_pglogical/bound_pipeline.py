"""A pipeline whose connections can be looked up: what every step works on."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, TypeVar

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.connections import Connections
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import ConfigurationError, PglogicalError, raise_all
from airflow_provider_pglogical.log import declarations
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.plan import job_specs
from airflow_provider_pglogical.postgres.connection import Connection, Database
from airflow_provider_pglogical.source import slot
from airflow_provider_pglogical.spark.launchers.launcher import Launcher, for_pipeline
from airflow_provider_pglogical.spark.launchers.running import Directing, run_job
from airflow_provider_pglogical.wording import some

logger = logging.getLogger(__name__)
T = TypeVar("T")

_TABLES_NAMED = 50


@dataclass
class BoundPipeline:
    """A pipeline with the means to reach its source, its log and Spark. Every step takes one."""

    pipeline: Pipeline
    connections: Connections
    given_launcher: Launcher | None = None  # in place of the one for `spark_conn_id`
    # When `pipeline` was last known to be the newest declaration.
    declared_at: datetime = field(default_factory=partial(datetime.now, UTC))

    @cached_property
    def source(self) -> Database:
        return self.database(self.pipeline.conn_id)

    @cached_property
    def launcher(self) -> Launcher:
        """Looked up on first use, so that capture works without the Spark connection."""
        return self.given_launcher or for_pipeline(self.pipeline, self.connections)

    def database(self, conn_id: str) -> Database:
        return Database(conn_id, partial(self.connections.postgres, conn_id))

    @cached_property
    def log(self) -> Log:
        uri, conn_id = self.pipeline.log_uri, self.pipeline.storage_conn_id
        return self.own(open_log(uri, conn_id, self.connections))

    def own(self, log: Log) -> Log:
        """Return the log, or raise if it is another pipeline's."""
        declared = (self.pipeline.name, self.pipeline.slot, self.pipeline.plugin.kind)
        owner = log.find_identity()
        if owner and (recorded := (owner.pipeline, owner.slot, owner.plugin)) != declared:
            raise PglogicalError(
                f"The log at {log.store.uri} belongs to the pipeline, slot and plugin {recorded}, "
                f"not {declared}. Give this pipeline its own log_uri, or drop the other first."
            )
        return log

    def obey_newest_declaration(self) -> None:
        """Replace `pipeline` by a newer declaration, if the log has recorded one.

        Call this before anything is changed by the declaration, and again after a long wait.
        """
        if not self.log.find_identity():
            return
        newest = declarations.newest(self.log, self.pipeline, self.declared_at)
        if newest != self.pipeline:
            logger.warning(
                "The pipeline has been declared anew since this run was made, so this run uses the "
                "newer tables, plugin, sinks and retention. To go back to the older ones, restore "
                "the DAG file and start a new run."
            )
            self.pipeline = newest

    @contextlib.contextmanager
    def holding_slot(self) -> Iterator[Connection]:
        """A connection to the source, while no other task of the pipeline uses the slot."""
        with slot.exclusively(self.source, self.pipeline.slot) as connection:
            self.obey_newest_declaration()
            yield connection

    def check_spark(self) -> None:
        self.check_placement()
        self.launcher.check()

    def check_placement(self) -> None:
        """Raise if executors on other machines could not reach the log or a warehouse."""
        here = [path for path in self.pipeline.locations if path.startswith("/")]
        if here and self.launcher.remote:
            spark = self.pipeline.spark_conn_id or "the launcher's"
            raise ConfigurationError(
                f"{here[0]} is on this machine, but Spark ({spark}) runs on others. "
                f"Use object storage, or write file://{here[0]} if every node mounts it."
            )

    def run(
        self,
        job: job_specs.Job,
        result: type[T],
        sink: Sink | None = None,
        directing: Directing | None = None,
    ) -> T:
        """Run a Spark job, and return its report."""
        self.check_placement()
        secrets = self.secrets(job, sink)
        report = run_job(job, sink, secrets, self.log, self.launcher, self.connections, directing)
        return serialization.restore(result, report)

    def kill_job(self) -> None:
        if launcher := vars(self).get("launcher"):  # one that is yet to be looked up has no job
            launcher.kill()

    def secrets(self, job: job_specs.Job, sink: Sink | None) -> job_specs.Secrets:
        """The secrets that this job needs, and no others."""
        hash_key = None if isinstance(job, job_specs.CompactJob) else self.hash_key()
        secrets = self.sink_secrets(sink) if sink else job_specs.Secrets(self.storage_options())
        if isinstance(job, job_specs.SnapshotJob):
            secrets.databases[job.conn_id] = self.connections.postgres(job.conn_id)
        job_key = job.key if isinstance(job, job_specs.SearchJob) else ""
        return replace(secrets, hash_key=hash_key, job_key=job_key)

    def sink_secrets(self, sink: Sink) -> job_specs.Secrets:
        """The secrets that reach the log and this sink."""
        own = sink.warehouse_conn_id
        return job_specs.Secrets(
            storage=self.storage_options(),
            databases={each: self.connections.postgres(each) for each in sink.database_conn_ids},
            catalog=sink.secret_properties(self.connections.properties),
            warehouse=self.connections.storage(own) if own else None,
        )

    def hash_key(self) -> str | None:
        """The key for `hash_columns`, if the pipeline has one."""
        if (conn_id := self.pipeline.hash_conn_id) is None:
            return None
        if not (key := self.connections.password(conn_id)):
            raise ConfigurationError(
                f"Connection {conn_id!r} has no password, which is to be the key for hash_columns. "
                "Give it a long random one."
            )
        return key

    def storage_options(self) -> dict[str, Any]:
        """obstore's options, looked up anew so that a job has the whole life of temporary keys."""
        conn_id = self.pipeline.storage_conn_id
        return self.connections.storage(conn_id) if conn_id else {}

    def followed(self, tables: Iterable[str]) -> tuple[str, ...]:
        """These tables' names as the log spells them. Raises for one that it does not have.

        A merged table stands for its members.
        """
        names, known = tuple(str(TableName.parse(text)) for text in tables), self.log.head().tables
        members = self.pipeline.members(known) if set(names) - known.keys() else {}
        raise_all(
            f"Pipeline {self.pipeline.name} has no table {name}. It has: "
            f"{some([*members, *known], _TABLES_NAMED)}."
            for name in names
            if name not in known and name not in members
        )
        return tuple(each for name in names for each in members.get(name) or [name])


def open_log(uri: str, conn_id: str | None, connections: Connections) -> Log:
    if not conn_id:
        return Log(Store(uri))
    return Log(Store(uri, connections.storage(conn_id), partial(connections.storage, conn_id)))
