"""A job and its result, as documents in the log. Secrets travel apart from both."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.selection import Selection
from airflow_provider_pglogical.config.serialization import Tagged
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log.formats import Base
from airflow_provider_pglogical.log.snapshot_progress import SnapshotPlan
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.plan.credentials import CredentialRefresh
from airflow_provider_pglogical.postgres.connection import Database
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.source.snapshot.copying import Copying
from airflow_provider_pglogical.source.snapshot.ranges import BlockRange

SECRETS_CONF, SECRETS_VARIABLE = "spark.pglogical.secrets", "PGLOGICAL_SECRETS"
COUNTS = ("inserts", "updates", "deletes", "truncates", "repaired")
_RESCUED = "rescued "


@dataclass(frozen=True, repr=False)
class Secrets:
    """What a job needs to reach the log, the databases and a catalog. It is never stored."""

    storage: dict[str, Any] = field(default_factory=dict)  # obstore's options for the log
    databases: dict[str, dict[str, Any]] = field(default_factory=dict)  # libpq's, by conn_id
    catalog: dict[str, str] = field(default_factory=dict)  # more properties of a lake's catalog
    refresh: CredentialRefresh | None = None
    hash_key: str | None = None
    warehouse: dict[str, Any] | None = None  # obstore's options, if a sink has its own
    job_key: str = ""  # for the rows' values in a job's files

    def database(self, conn_id: str) -> Database:
        first, refresh = self.databases.get(conn_id, {}), self.refresh
        if refresh is None:
            return Database.fixed(conn_id, first)
        store = self.store(refresh.log_uri)
        login = partial(refresh.login, store, conn_id, first)
        return Database(conn_id, login, renew=partial(refresh.ask, store))

    def store(self, uri: str) -> Store:
        return Store(uri, self.storage)

    def encrypt(self, newer: "Secrets") -> str:
        """Newer secrets, in a form that only the job which has these can read."""
        assert self.refresh
        return self.refresh.encrypt(serialization.dumps(newer)).decode()

    def renewed(self, encrypted: str) -> "Secrets":
        assert self.refresh
        newer = serialization.loads(Secrets, self.refresh.decrypt(encrypted))
        return replace(newer, refresh=self.refresh)


@dataclass(frozen=True)
class ApplyJob(Tagged):
    """Bring a sink's tables up to `end`. `start` only bounds a repair."""

    sink: Sink
    selection: Selection
    start: Position
    end: Position
    tables: tuple[str, ...] | None = None
    repair: bool = False  # the keys that the range touched
    reload: bool = False  # whole tables
    compacts: bool = True  # false where the user has taken compaction over
    kind: str = field(default="apply", init=False)


@dataclass(frozen=True)
class ContinuousJob(Tagged):
    """Apply each window as it arrives. `plan.instructions` says to which sink, and for how long."""

    interval_seconds: float  # between windows
    kind: str = field(default="continuous", init=False)


@dataclass(frozen=True)
class SnapshotJob(Tagged):
    """Have executors copy ranges of an exported snapshot into the log."""

    conn_id: str
    copying: Copying
    ranges: tuple[BlockRange, ...]
    connections: int
    kind: str = field(default="snapshot", init=False)


@dataclass(frozen=True)
class RebaseJob(Tagged):
    """Make newer bases of these tables."""

    tables: tuple[str, ...]
    end: Position
    kind: str = field(default="fold", init=False)


@dataclass(frozen=True)
class ProofJob(Tagged):
    """Write and sum the rows that these plans' tables had in the log at a gap."""

    plans: tuple[SnapshotPlan, ...]
    salt: str
    kind: str = field(default="proof", init=False)


@dataclass(frozen=True)
class VerifyJob(Tagged):
    """Apply up to the snapshots, and compare with them."""

    apply: ApplyJob
    snapshots: tuple[Base, ...]
    kind: str = field(default="verify", init=False)


@dataclass(frozen=True)
class CompactJob(Tagged):
    """Compact these tables of a lake sink."""

    sink: Sink
    tables: tuple[str, ...]
    only_mends: bool = False  # the faulty files of earlier releases; the rest is the user's to do
    kind: str = field(default="compact", init=False)


@dataclass(frozen=True)
class SearchJob(Tagged):
    """Find an erasure's rows in a sink. Its subjects and its result are encrypted."""

    sink: Sink
    targets: tuple[tuple[str, ...], ...]  # of each subject
    subjects: str
    key: str = field(default="", repr=False, metadata=serialization.NEVER_STORED)
    kind: str = field(default="search", init=False)


@dataclass(frozen=True)
class EraseJob(Tagged):
    """Remove the rows of all recorded erasures from these tables of a sink."""

    sink: Sink
    targets: tuple[str, ...]
    kind: str = field(default="erase", init=False)


Job = (
    ApplyJob
    | ContinuousJob
    | SnapshotJob
    | RebaseJob
    | ProofJob
    | VerifyJob
    | CompactJob
    | SearchJob
    | EraseJob
)


@dataclass(frozen=True)
class Description:
    """The document `job.json`."""

    job: Job


@dataclass(frozen=True)
class Failure:
    """An error as text, and whether a retry can mend it."""

    message: str
    transient: bool = False


@dataclass(frozen=True)
class Result:
    """The document `result.json`: the job's report, or why it has none."""

    value: Any = None
    failure: Failure | None = None
    warnings: tuple[str, ...] = ()


@dataclass
class TableReport:
    """What one job did to one table. A load counts the rows of the base as inserts."""

    watermark: Position
    loaded: bool = False
    inserts: int = 0
    updates: int = 0
    deletes: int = 0
    truncates: int = 0
    repaired: int = 0  # changes whose keys were set right
    rescued: dict[str, int] = field(default_factory=dict)
    reason: str | None = None  # why it was loaded, or reconciled
    rewritten: int = 0  # rows, by a repair or a reconciliation
    gaps: list[str] = field(default_factory=list)  # the changes that its past rows lack, and why

    @property
    def counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in COUNTS}

    def add(self, later: "TableReport") -> None:
        self.watermark, self.loaded = later.watermark, self.loaded or later.loaded
        self.reason = later.reason or self.reason
        self.rewritten += later.rewritten
        self.gaps += later.gaps
        for name, count in later.counts.items():
            setattr(self, name, getattr(self, name) + count)
        self.rescued = dict(Counter(self.rescued) + Counter(later.rescued))

    @property
    def totals(self) -> dict[str, int]:
        """As the flat counts that a receipt adds up."""
        rescued = {_RESCUED + column: count for column, count in self.rescued.items()}
        return {"loads": int(self.loaded), "rewritten": self.rewritten} | self.counts | rescued

    @classmethod
    def from_totals(cls, watermark: Position, totals: Counter[str]) -> "TableReport":
        rescued = {k.removeprefix(_RESCUED): n for k, n in totals.items() if k.startswith(_RESCUED)}
        counts = {name: totals[name] for name in (*COUNTS, "rewritten")}
        return cls(watermark, totals["loads"] > 0, rescued=rescued, reason=None, gaps=[], **counts)


@dataclass
class ApplyReport:
    """What an apply job did, and could not do, by source table."""

    tables: dict[str, TableReport] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)

    def add(self, name: str, later: TableReport) -> None:
        self.tables.setdefault(name, TableReport(later.watermark)).add(later)


@dataclass(frozen=True)
class Keys:
    """How many keys differ in one way, and a few of them."""

    count: int = 0
    examples: tuple[str, ...] = ()  # row values: for a terminal, never for XCom or a log


@dataclass(frozen=True)
class Comparison:
    """How a sink's table differs from the source's at one position."""

    position: Position
    rows: int
    missing: Keys
    extra: Keys
    differing: Keys
    columns: tuple[str, ...] = ()  # in which rows differ
    log_differs: bool | None = None  # from the source too; None if that was not looked at
    # By column: the values that only their rescued text has exactly, and of those, the numbers
    # that are not merely rounded, but too large for the column, or NaN.
    rescued: dict[str, int] = field(default_factory=dict)
    out_of_range: dict[str, int] = field(default_factory=dict)
    # By column: the rows that a filter on it can miss, since their files' statistics deny them.
    hidden: dict[str, int] = field(default_factory=dict)

    @property
    def kinds(self) -> dict[str, Keys]:
        """The ways in which it does differ."""
        kinds = {"missing": self.missing, "extra": self.extra, "differing": self.differing}
        return {kind: keys for kind, keys in kinds.items() if keys.count}

    @property
    def equal(self) -> bool:
        return not (self.kinds or self.hidden)


@dataclass
class VerifyReport:
    """The comparisons of one sink, by source table."""

    tables: dict[str, Comparison] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)

    def without_values(self) -> "VerifyReport":
        """With counts and column names only."""
        tables = {
            name: replace(each, **{kind: Keys(keys.count) for kind, keys in each.kinds.items()})  # type: ignore[arg-type]
            for name, each in self.tables.items()
        }
        return replace(self, tables=tables)


def result_path(job_path: str) -> str:
    return job_path.removesuffix("job.json") + "result.json"


def log_uri_of(job_uri: str) -> str:
    """Empty if the URI is not that of a job."""
    return job_uri.rpartition("/jobs/")[0]
