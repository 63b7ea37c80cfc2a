"""The messages of both output plugins, under the names of PostgreSQL's manual.

Times are microseconds since 2000-01-01 UTC, as on the wire.
"""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from airflow_provider_pglogical.protocol.identifiers import qualified

NULL, UNCHANGED, TEXT, BINARY = b"nutb"
HASHED, WITHHELD = b"hx"  # no plugin sends these: the log has them in place of protected values
INSERT, UPDATE, DELETE = b"IUD"
OPERATIONS = {INSERT: "insert", UPDATE: "update", DELETE: "delete"}
EPOCH = datetime(2000, 1, 1, tzinfo=UTC)
UNIX_OFFSET = int(EPOCH.timestamp()) * 1_000_000
TIMES = range(-63_082_281_600_000_000, 252_455_616_000_000_000)  # the years 1 to 9999


def to_datetime(time: int) -> datetime:
    return EPOCH + timedelta(microseconds=time)


def from_datetime(moment: datetime) -> int:
    # Airflow's times are pendulum's, whose own differences do not divide by a timedelta.
    return (datetime.fromisoformat(moment.isoformat()) - EPOCH) // timedelta(microseconds=1)


class Startup(NamedTuple):
    answer: dict[str, str]


class Begin(NamedTuple):
    commit_lsn: int
    time: int
    xid: int


class Commit(NamedTuple):
    commit_lsn: int
    end_lsn: int
    time: int


class Origin(NamedTuple):
    origin_lsn: int
    name: str


class Attribute(NamedTuple):
    name: str
    is_key: bool
    type_oid: int | None = None  # pglogical sends no types
    typmod: int = -1


class Relation(NamedTuple):
    id: int
    schema: str
    table: str
    identity: str | None  # as in pg_class.relreplident; pglogical doesn't send it
    attributes: tuple[Attribute, ...]

    @property
    def place(self) -> int | str:
        """pgoutput's ids are OIDs. pglogical's may be anything, so its tables go by name."""
        return self.id if self.identity else qualified(self.schema, self.table)


class Type(NamedTuple):
    oid: int
    schema: str
    name: str


class Value(NamedTuple):
    kind: int
    value: bytes | None = None


class Row(NamedTuple):
    """An Insert, Update or Delete."""

    operation: int
    relation_id: int
    old: tuple[Value, ...] | None
    new: tuple[Value, ...] | None


class Truncate(NamedTuple):
    relation_ids: tuple[int, ...]
    cascade: bool
    restart_identity: bool


class LogicalMessage(NamedTuple):
    transactional: bool
    lsn: int
    prefix: str
    content: bytes


class StreamStart(NamedTuple):
    xid: int
    first: bool


class StreamStop(NamedTuple):
    pass


class StreamCommit(NamedTuple):
    xid: int
    commit_lsn: int
    end_lsn: int
    time: int


class StreamAbort(NamedTuple):
    xid: int
    subxid: int
    abort_lsn: int | None = None  # these two come with version 4 and streaming=parallel
    time: int | None = None


class TwoPhase(NamedTuple):
    """Begin Prepare, Prepare, Stream Prepare or Commit Prepared: they share one layout."""

    kind: bytes
    lsn: int
    end_lsn: int
    time: int
    xid: int
    gid: str


class RollbackPrepared(NamedTuple):
    prepare_end_lsn: int
    end_lsn: int
    prepare_time: int
    time: int
    xid: int
    gid: str


Message = (
    Startup
    | Begin
    | Commit
    | Origin
    | Relation
    | Type
    | Row
    | Truncate
    | LogicalMessage
    | StreamStart
    | StreamStop
    | StreamCommit
    | StreamAbort
    | TwoPhase
    | RollbackPrepared
)
