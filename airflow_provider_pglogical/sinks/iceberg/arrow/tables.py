"""What the writer needs of a table, whichever catalog has it.

A commit is made in two steps, so that the costly one can run on an executor: `Version.stage`
prepares it, and nothing shows until the driver calls `Table.publish`.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.update import TableUpdate

from airflow_provider_pglogical.sinks.iceberg.arrow.storage import Storage
from airflow_provider_pglogical.sinks.interface import Commit


class Version(Protocol):
    """One state of a table, on which a commit is planned."""

    is_light: ClassVar[bool]  # it only names its metadata, so a writer can keep it

    @property
    def io(self) -> Storage: ...

    @property
    def location(self) -> str:
        """Where the catalog has the table."""

    def metadata(self) -> TableMetadata | None:
        """None if the commit is to create the table."""

    def as_json(self) -> dict[str, Any]:
        """The metadata of a table that exists, which is far quicker to get this way."""

    def for_task(self) -> "Version":
        """As much of it as a write needs. That is small, and can be pickled."""

    def stage(
        self, evolved: TableMetadata, applied: Sequence[TableUpdate], rest: Sequence[TableUpdate]
    ) -> Any:
        """Prepare a commit of all these updates. `evolved` is this version after the first."""


class Table(Protocol):
    """A table's place in a catalog. The table need not exist."""

    @property
    def target(self) -> str: ...

    def current(self) -> Version | None:
        """The present version. None if there is no table."""

    def first_version(self, commit: Commit) -> Version:
        """What the first commit of a table that does not exist is to be planned on."""

    def publish(self, staged: Any) -> None:
        """Raises `LostRaceError` unless the table still has the rows that were planned on."""


class Catalog(Protocol):
    """Where a sink's tables are found by name."""

    def table(self, target: str) -> Table: ...

    def close(self) -> None: ...
