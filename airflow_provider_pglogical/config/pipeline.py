"""What the user declares. Frozen and validated when the DAG is parsed; no I/O and no secrets."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from airflow_provider_pglogical.config import spelling
from airflow_provider_pglogical.config.locations import folder
from airflow_provider_pglogical.config.names import TableName, TablePattern
from airflow_provider_pglogical.config.selection import Selection, Table, as_tables
from airflow_provider_pglogical.config.serialization import Tagged
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.config.validation import (
    check_types,
    checked_uri,
    require,
    require_literal,
    require_name,
    require_unique,
)
from airflow_provider_pglogical.protocol.startup import PGLOGICAL, PGOUTPUT

Count = Annotated[int, Field(ge=1)]
Duration = Annotated[timedelta, Field(gt=timedelta(0))]


@dataclass(frozen=True, kw_only=True)
class PgOutput(Tagged):
    """PostgreSQL's built-in output plugin, for ``Pipeline(plugin=...)``.

    An option that the server is too old for is turned off, with a warning.

    :param publications: Publications that a DBA maintains. By default, the pipeline uses the one of
        its own name, and creates and maintains it if there is none.
    :param streaming: Have large transactions sent before they end, so that the server need not
        spill them to disk (14+).
    :param two_phase: Have prepared transactions sent at ``PREPARE``. They wait in the log until
        they commit. A slot cannot turn this off again (15+).
    :param binary: Have values sent in binary, if every mirrored column's type allows it (14+).
    :param messages: Keep the messages of ``pg_logical_emit_message`` in the log (14+).
    :param origin: ``"none"`` leaves out transactions that were replicated from elsewhere.
    """

    publications: Sequence[str] = ()
    streaming: bool = False
    two_phase: bool = False
    binary: bool = False
    messages: bool = False
    origin: Literal["any", "none"] = "any"
    kind: str = field(default=PGOUTPUT, init=False, repr=False)

    def __post_init__(self) -> None:
        check_types(self)


@dataclass(frozen=True, kw_only=True)
class PgLogical(Tagged):
    """The output plugin of the pglogical 2 extension, for ``Pipeline(plugin=...)``.

    :param replication_sets: Sets that a DBA maintains. By default, the pipeline uses the one of its
        own name, and creates and maintains it if there is none, which takes a superuser.
    :param binary: Have values sent in binary, if every mirrored column's type allows it.
    :param origin: ``"none"`` leaves out transactions that were replicated from elsewhere.
    """

    replication_sets: Sequence[str] = ()
    binary: bool = False
    origin: Literal["any", "none"] = "any"
    kind: str = field(default=PGLOGICAL, init=False, repr=False)

    def __post_init__(self) -> None:
        check_types(self)


@dataclass(frozen=True, kw_only=True)
class SparkOptions:
    """Settings of the pipeline's Spark jobs, for ``Pipeline(spark=...)``.

    On Spark Connect, only the entries of ``conf`` that a session can change apply.

    :param conf: Spark properties. They override the provider's own, except that lists, such as
        ``spark.jars``, are merged.
    :param jars: More JARs, as for ``--jars``.
    :param packages: More Maven coordinates, as for ``--packages``.
    :param default_packages: False leaves out the sinks' usual JARs, for when ``jars``, ``packages``
        or the cluster provides them.
    """

    conf: Mapping[str, str] = field(default_factory=dict)
    jars: Sequence[str] = ()
    packages: Sequence[str] = ()
    default_packages: bool = True

    def __post_init__(self) -> None:
        check_types(self)


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """The declaration of which PostgreSQL tables are copied, and to which sinks.

    A pipeline reads one replication slot into its log: files at ``log_uri`` that hold a snapshot of
    each table (its base) and the changes since. Sinks are filled from that log.

    Give it to ``ReplicationTaskGroup``, or to single operators and sensors. It is checked when the
    DAG is parsed, and is not templated.

    :param name: Lower-case letters, digits and underscores. It also names the slot, the
        publication, the task group, the assets and the metrics.
    :param conn_id: The source's Airflow connection, of type ``postgres``.
    :param tables: What to copy: names as in SQL, patterns such as ``billing.*`` and
        ``tenant_*.orders``, or ``Table(...)`` with options. A name without a schema is in
        ``public``.
    :param log_uri: Where the log is kept: an absolute path, or an ``s3://``, ``gs://``, ``az://``
        or ``abfss://`` URI. Every task and every Spark node must reach it.
    :param sinks: Where the tables go. Without any, the pipeline only captures.
    :param exclude_tables: Names or patterns that are taken out of ``tables``.
    :param plugin: The slot's output plugin and its options: ``PgOutput()`` or ``PgLogical()``.
    :param slot_name: The slot's name, if it is not to be ``name``.
    :param adopt_slot: Take over an existing slot that the log does not record. Dropping the
        pipeline leaves such a slot in place.
    :param failover: Make the slot one that standbys synchronise (17+).
    :param transport: Read the slot through ``"sql"`` functions, or the replication ``"stream"``.
        ``"auto"`` takes SQL unless the backlog is large.
    :param storage_conn_id: An Airflow connection with the credentials for ``log_uri``. By default,
        they come from the environment or the platform's identity.
    :param spark_conn_id: A ``spark`` or ``spark_connect`` connection. By default, jobs run in a
        local Spark on the worker.
    :param spark: Settings of the Spark jobs.
    :param commit_interval: How often a continuous run stores a window, and writes it to the sinks.
    :param retention: How long the log keeps changes, and so how far back a backfill can go.
    :param compact_every: How many commits a lake table takes between compactions. ``None`` leaves
        compaction and expiry to you.
    :param snapshot_connections: How many source connections a snapshot reads through at once.
    :param snapshot_lock_timeout: How long a snapshot, or a new slot, waits for other transactions.
    :param auto_resnapshot_max_bytes: If a table of this size or more needs a new snapshot, as after
        some DDL, it waits until you ask for one. With 0, every table waits. By default, none does.
    :param max_age: How old a table's data may be before the status page calls it late. By default,
        the page goes by the DAG's schedule.
    :param hash_conn_id: An Airflow connection whose password is the key for ``hash_columns``.
    :param type_map: Types in lake sinks that replace the usual ones, by the source's type, such as
        ``{"numeric": "decimal(38,9)"}``. A table's ``column_types`` come first.
    :param round_decimals: Round a value half to even if it has more decimal places than the type
        from ``type_map`` or ``column_types``. By default, it is rescued.
    :param generated_columns: Copy stored generated columns too (18+).
    """

    name: str
    conn_id: str
    tables: Sequence[str | Table]
    log_uri: str
    sinks: Sequence[Sink] = ()
    exclude_tables: Sequence[str] = ()
    plugin: PgOutput | PgLogical = field(default_factory=PgOutput)
    slot_name: str | None = None
    adopt_slot: bool = False
    failover: bool = False
    transport: Literal["auto", "sql", "stream"] = "auto"
    storage_conn_id: str | None = None
    spark_conn_id: str | None = None
    spark: SparkOptions = field(default_factory=SparkOptions)
    commit_interval: Duration = timedelta(seconds=5)
    retention: Duration = timedelta(days=7)
    compact_every: Count | None = 24
    snapshot_connections: Count = 4
    snapshot_lock_timeout: Duration = timedelta(minutes=5)
    auto_resnapshot_max_bytes: NonNegativeInt | None = None
    max_age: Duration | None = None
    hash_conn_id: str | None = None
    type_map: Mapping[str, str] = field(default_factory=dict)
    round_decimals: bool = False
    generated_columns: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "log_uri", checked_uri("log_uri", self.log_uri))
        check_types(self)
        require_name("name", self.name)
        require_name("slot_name", self.slot)
        require_literal("conn_id", self.conn_id)
        require(
            not self.log_uri.startswith("hdfs:"),
            "log_uri is on HDFS, which the log does not support. Use object storage, or a path.",
        )
        require(self.tables, "tables is empty. List at least one, such as ['public.orders'].")
        require_unique(
            "table", [table.pattern for table in as_tables(self.tables)], "List it once."
        )
        for text in self.exclude_tables:
            TablePattern.parse(text)
        types = {
            source: spelling.lake_type(kind, f"{source!r} in type_map")
            for source, kind in self.type_map.items()
        }
        object.__setattr__(self, "type_map", types)
        for source, kind in types.items():
            require(
                "[" not in source and "<" not in kind,
                f"type_map has the array {source!r}: {kind!r}. Name the elements' types, and their "
                "arrays follow.",
            )
        self._check_sinks()
        for table in self.entries:
            require(
                self.hash_conn_id or not table.hash_columns,
                f"{table.name} has hash_columns, but there is no key. Put a long random one in the "
                "password of an Airflow connection, and name that as Pipeline(hash_conn_id=...).",
            )

    def _check_sinks(self) -> None:
        for sink in self.sinks:
            sink.require_fit(self.selection)
        require_unique("sink", [sink.name for sink in self.sinks], "Give each its own name=.")
        for one, other in itertools.combinations(self.sinks, 2):
            require(
                not one.shares_folders_with(other),
                f"Sinks {one.name} and {other.name} both keep their tables in {one.location}, "
                "where each one's maintenance would delete the other's files. Give each its own "
                "warehouse or namespace.",
            )

    @property
    def slot(self) -> str:
        return self.name if self.slot_name is None else self.slot_name

    @cached_property
    def selection(self) -> Selection:
        return Selection(
            as_tables(self.tables),
            tuple(self.exclude_tables),
            self.type_map,
            self.round_decimals,
            self.generated_columns,
            self.hash_conn_id,
        )

    @property
    def entries(self) -> list[Table]:
        """Those of `tables`, and of each sink's."""
        lists = self.tables, *(sink.tables or () for sink in self.sinks)
        return [table for each in lists for table in as_tables(each)]

    def sink(self, name: str | None) -> Sink:
        """The sink of this name; without one, the only sink."""
        matching = [sink for sink in self.sinks if name in (None, sink.name)]
        require(
            len(matching) == 1,
            f"Found sink={name!r}, but pipeline {self.name} has the sinks "
            f"{[sink.name for sink in self.sinks]}. Name one of them.",
        )
        return matching[0]

    def members(self, tables: Iterable[str]) -> dict[str, list[str]]:
        """Those of these source tables that some sink merges, by the merged table's name."""
        found, selection = defaultdict[str, list[str]](list), self.selection
        for table in tables if any(entry.merge_into for entry in self.entries) else ():
            for merged in {sink.merged_into(selection, table) for sink in self.sinks}:
                if merged:
                    found[merged].append(table)
        return dict(found)

    def location_inside(self, sink: Sink, table: TableName) -> str | None:
        """The log or the warehouse that lies in this table's folder, if one does."""
        if (warehouse := folder(sink.location)) is None:
            return None
        own = f"{warehouse}{table.schema}/{table.table}/"
        return next((uri for uri in self.locations if (folder(uri) or "").startswith(own)), None)

    @property
    def locations(self) -> list[str]:
        """The paths and URIs of the log and of the sinks."""
        return [self.log_uri, *(sink.location for sink in self.sinks if sink.location)]
