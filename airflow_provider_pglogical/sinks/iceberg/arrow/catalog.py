"""A REST, Glue, JDBC or Hive catalog, through PyIceberg.

It is asked for no branch and no staged create, which several catalogs refuse. So a table is created
empty, and its first commit brings rows and watermark like any other.
"""

# PyIceberg's models take their fields' names, but are typed by their aliases.
# mypy: disable-error-code="call-arg"

import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import requests
from pyiceberg import exceptions
from pyiceberg.catalog import delete_files, load_catalog
from pyiceberg.table import Table as LoadedTable
from pyiceberg.table import update as u
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.refs import MAIN_BRANCH

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.sinks.iceberg import IcebergSink
from airflow_provider_pglogical.config.sinks.iceberg_properties import (
    catalog_obstacle,
    for_pyiceberg,
)
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.sinks.iceberg.arrow import cleanup, evolution, manifests
from airflow_provider_pglogical.sinks.iceberg.arrow.rest import PatientRestCatalog
from airflow_provider_pglogical.sinks.iceberg.arrow.storage import Storage
from airflow_provider_pglogical.sinks.iceberg.arrow.updates import OwnUpdate
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from airflow_provider_pglogical.sinks.interface import Commit, lost_race
from airflow_provider_pglogical.sinks.lake import folders

T = TypeVar("T")

_REFUSALS = (
    exceptions.BadRequestError,
    exceptions.ForbiddenError,
    exceptions.OAuthError,
    exceptions.UnauthorizedError,
    PermissionError,
)


class Staged(NamedTuple):
    """A commit as a catalog takes it."""

    requirements: tuple[u.TableRequirement, ...]
    updates: tuple[u.TableUpdate, ...]


@dataclass(frozen=True)
class CatalogVersion:
    """A table as its catalog gave it, with the credentials that came along."""

    _metadata: TableMetadata
    io: Storage

    is_light: ClassVar[bool] = False

    @property
    def location(self) -> str:
        return self._metadata.location

    def metadata(self) -> TableMetadata:
        return self._metadata

    def as_json(self) -> dict[str, Any]:
        return dict(json.loads(self._metadata.model_dump_json()))

    def for_task(self) -> "CatalogVersion":
        """Without its history, which may be megabytes."""
        heads = {ref.snapshot_id for ref in self._metadata.refs.values()}
        snapshots = [each for each in self._metadata.snapshots if each.snapshot_id in heads]
        recent = {"snapshots": snapshots, "snapshot_log": [], "metadata_log": []}
        return replace(self, _metadata=self._metadata.model_copy(update=recent))

    def stage(
        self,
        evolved: TableMetadata,
        applied: Sequence[u.TableUpdate],
        rest: Sequence[u.TableUpdate],
    ) -> Staged:
        """The fence: `main` is the snapshot that was planned, in the same schema and spec."""
        base = self._metadata
        fence = (
            u.AssertTableUUID(uuid=base.table_uuid),
            u.AssertRefSnapshotId(ref=MAIN_BRANCH, snapshot_id=base.current_snapshot_id),
            u.AssertCurrentSchemaId(current_schema_id=base.current_schema_id),
            u.AssertLastAssignedFieldId(last_assigned_field_id=base.last_column_id),
            u.AssertDefaultSpecId(default_spec_id=base.default_spec_id),
        )
        return Staged(fence, (*applied, *rest))


class ServedCatalog:
    """A sink's catalog. Making one connects to it."""

    def __init__(
        self, sink: IcebergSink, properties: Mapping[str, str], *, checking: bool = False
    ) -> None:
        self.sink, self.properties, self._creating = sink, properties, threading.Lock()
        # PyIceberg's client of Hive has one socket.
        self._turn = threading.RLock() if sink.catalog_type == "hive" else contextlib.nullcontext()
        options: dict[str, Any] = {"py-io-impl": f"{Storage.__module__}.{Storage.__name__}"}
        if checking and sink.catalog_type == "jdbc":
            options["init_catalog_tables"] = "false"
        if checking and sink.catalog_type == "glue":
            options["glue.max-retries"] = 1
        opener = PatientRestCatalog if sink.catalog_type == "rest" else load_catalog
        with self.asking():
            load = partial(opener, sink.catalog_name, **for_pyiceberg(properties), **options)
            self.client = self._despite_rivals(load)
            self._probe(checking=checking)

    def table(self, target: str) -> "CatalogTable":
        return CatalogTable(self, target)

    def _probe(self, *, checking: bool) -> None:
        """Raise unless the catalog answers, and accepts our login. A REST catalog just has."""
        match self.sink.catalog_type:
            case "jdbc":  # which may have no tables yet
                self.client.engine.connect().close()  # type: ignore[attr-defined]
            case "glue" if checking:  # a job may lack the right to
                self.client.list_namespaces()
            case "hive":
                try:
                    self.client.list_namespaces()
                except Exception as error:
                    if "TSocket read 0 bytes" in str(error):
                        raise UnsupportedError("its metastore hangs up, as under SASL") from None
                    raise

    def create_namespace(self, name: str) -> None:
        warehouse = self.sink.catalog_type == "hive" and self.sink.location
        place = {"location": f"{warehouse.rstrip('/')}/{name}.db"} if warehouse else {}

        def create() -> None:
            if not self.client.namespace_exists((name,)):
                self.client.create_namespace((name,), place)

        with self._creating, contextlib.suppress(exceptions.NamespaceAlreadyExistsError):
            self._despite_rivals(create)

    def _despite_rivals(self, create_if_absent: Callable[[], T]) -> T:
        """Another sink's job may be creating a JDBC catalog's tables, or a namespace, too."""
        if self.sink.catalog_type == "jdbc":
            from sqlalchemy.exc import IntegrityError, ProgrammingError

            with contextlib.suppress(IntegrityError, ProgrammingError):
                return create_if_absent()
        return create_if_absent()

    def close(self) -> None:
        self.client.close()

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Use the client within this, which puts its errors in our terms."""
        try:
            with self._turn:
                yield
        except PglogicalError:
            raise
        except requests.exceptions.SSLError:
            raise UnsupportedError("Python does not trust its catalog's certificate") from None
        except Exception as error:
            said = f"{type(error).__name__}: {' '.join(str(error).split())}"
            problem = f"The catalog of sink {self.sink.name} failed: {said}."
            if isinstance(error, _REFUSALS):
                raise PglogicalError(
                    f"{problem} Check its properties, its conn_id, and what that login may do."
                ) from None
            raise TransientError(
                f"{problem} Check its properties and that it is up, then retry."
            ) from None


@dataclass(frozen=True)
class CatalogTable:
    """A table's name in such a catalog. The table need not exist."""

    catalog: ServedCatalog
    target: str

    def current(self) -> CatalogVersion | None:
        with self.catalog.asking():
            table = self._load()
        return self._version(table) if table else None

    def first_version(self, commit: Commit) -> CatalogVersion:
        schema, spec, properties = evolution.new_table(commit)
        if warehouse := self.catalog.sink.location:
            folders.require_own("/".join([warehouse, *self._name]), folders.ICEBERG)
        with self.catalog.asking():
            self.catalog.create_namespace(self._name[0])
            try:
                table = self.catalog.client.create_table(
                    self._name, schema, partition_spec=spec, properties=properties
                )
            except exceptions.TableAlreadyExistsError:
                raise lost_race(self.target) from None
        return self._version(table)

    def publish(self, staged: Staged) -> None:
        with self.catalog.asking():
            if (before := self._load()) is None:
                raise lost_race(self.target)
            is_rest = self.catalog.sink.catalog_type == "rest"
            updates = tuple(
                _dated(each, before.metadata)
                for each in staged.updates
                if not (is_rest and isinstance(each, OwnUpdate))
            )
            try:
                after = self.catalog.client.commit_table(
                    before, staged.requirements, updates
                ).metadata
            except Exception as error:
                after = self._after_failure(staged, error)
        if not is_rest:  # which keeps its own metadata files
            stale = cleanup.stale_metadata(before.metadata, after)
            delete_files(before.io, set(stale), "metadata")

    def _after_failure(self, staged: Staged, error: Exception) -> TableMetadata:
        """The table, if the commit took effect and only its answer was lost.

        Catalogs differ in how they report a lost race, so this looks for itself.
        """
        if (table := self._load()) is None:
            raise lost_race(self.target)
        now = table.metadata
        added = [each.snapshot for each in staged.updates if isinstance(each, u.AddSnapshotUpdate)]
        if any(now.snapshot_by_id(each.snapshot_id) for each in added):
            return now
        try:
            for requirement in staged.requirements:
                requirement.validate(now)
        except exceptions.CommitFailedException:
            raise lost_race(self.target) from None
        overtaken = any((each.sequence_number or 0) < now.next_sequence_number() for each in added)
        if overtaken or isinstance(error, exceptions.CommitFailedException):
            raise lost_race(self.target)  # to a commit that left `main` alone
        raise error

    @property
    def _name(self) -> tuple[str, ...]:
        return tuple(TableName.parse(self.target))

    def _load(self) -> LoadedTable | None:
        with contextlib.suppress(exceptions.NoSuchTableError):
            return self.catalog.client.load_table(self._name)
        return None

    def _version(self, table: LoadedTable) -> CatalogVersion:
        sink, location = self.catalog.sink, table.metadata.location
        if sink.catalog_type != "rest" and not (sink.clouds or local_path(location)):
            raise UnsupportedError("only Hadoop's configuration says how to reach its files")
        vend = partial(_vended, sink, self.catalog.properties, self._name)
        return CatalogVersion(table.metadata, Storage(table.io.properties, vend))


def _vended(
    sink: IcebergSink, properties: Mapping[str, str], table: tuple[str, ...]
) -> Mapping[str, Any]:
    """The storage's properties, as the catalog gives them now. It may be asked by a task."""
    with contextlib.closing(ServedCatalog(sink, properties)) as catalog, catalog.asking():
        return catalog.client.load_table(table).io.properties


def _dated(update: u.TableUpdate, table: TableMetadata) -> u.TableUpdate:
    """The fence lets others change a table's properties after a snapshot was staged."""
    if not isinstance(update, u.AddSnapshotUpdate):
        return update
    now = {"timestamp_ms": manifests.date_after(table)}
    return u.AddSnapshotUpdate(snapshot=update.snapshot.model_copy(update=now))


def check(sink: IcebergSink, properties: Mapping[str, str]) -> None:
    """Open a catalog, where PyIceberg can, and change nothing in it."""
    if not catalog_obstacle(properties):
        with contextlib.suppress(UnsupportedError):
            ServedCatalog(sink, properties, checking=True).close()
