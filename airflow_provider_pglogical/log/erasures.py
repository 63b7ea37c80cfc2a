"""The record of the rows that have been erased, by which a sink that still has them removes them.

While an erasure is under way its record has the rows' keys in clear, as the log itself does. From
then on it has keyed hashes of them.
"""

import bisect
import hmac
import secrets
from dataclasses import dataclass, field, replace
from datetime import datetime

from airflow_provider_pglogical import clock
from airflow_provider_pglogical.log import hashing
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.log.documents import damaged
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.protocol.lsn import Position

_INDEX = "erasures/index.json"

Moment = tuple[int, int, int]  # an epoch, a commit's LSN, and a place in that transaction
Life = tuple[Moment, Moment]  # from when, and until before when, a row had one key
LAST = 1 << 62  # the place after all changes of a transaction


def before(position: Position) -> Moment:
    """The moment at which a table is as it is at this position."""
    return position.epoch, position.lsn - 1, LAST


@dataclass(frozen=True)
class Epochs:
    """Tells the epoch of a sink's row by its time, since most sinks store none."""

    floor: Position
    floor_time: datetime
    openings: tuple[datetime, ...]  # of the epochs after the floor's

    def of(self, time: datetime, lsn: int) -> int:
        if time < self.floor_time - clock.SKEW and lsn > self.floor.lsn:
            return 0  # before a restore that took the LSNs back
        return self.floor.epoch + bisect.bisect_right(self.openings, time)


@dataclass(frozen=True)
class Sought:
    """A column by which rows are looked for, wherever they are stored."""

    column: Column
    names: tuple[str, ...]  # all that it is known to have had, newest first
    hashed: bool  # somewhere, and so its values are compared by their hashes everywhere


@dataclass(frozen=True)
class Subject:
    """Some rows of one table: those that have had one of `values`, and those of `lives`."""

    tables: tuple[str, ...]  # its names
    relation: int
    column: Sought
    key: tuple[Sought, ...]  # without a key, all its columns
    keyed: bool
    end: Position  # what commits from here on stays
    epochs: Epochs
    is_current: bool = True  # or else the table has got another key at `end`
    values: tuple[str, ...] = ()
    lives: dict[str, tuple[Life, ...]] = field(default_factory=dict)  # by key
    sweeps: bool = False  # any row that a lake has marked as deleted may be one of them
    salt: str = ""  # with one, values and keys are given by their `digest`
    hash_key_id: str = ""  # of the key that its hashes and digests need

    def digest(self, text: str, hash_key: str | None) -> str:
        secret = self.salt + (hash_key or "" if self.hash_key_id else "")
        return hmac.digest(secret.encode(), text.encode(), "sha256")[:16].hex()

    def without_values(self, hash_key: str | None) -> "Subject":
        if self.salt:
            return self
        salted = replace(self, salt=secrets.token_hex(16), hash_key_id=hashing.key_id(hash_key))
        return replace(
            salted,
            values=tuple(salted.digest(value, hash_key) for value in self.values),
            lives={salted.digest(key, hash_key): lives for key, lives in self.lives.items()},
        )


@dataclass(frozen=True)
class Found:
    """What the log, or one sink, has of a table's rows that are erased."""

    table: str
    place: str
    rows: int  # versions and changes, each as often as it is stored
    loses: str = ""  # for people: what else erasing them costs


@dataclass(frozen=True)
class ErasureReceipt:
    """What an erasure did, or would do. It has no row's values. This is its XCom value."""

    columns: dict[str, str]  # by table
    values: int  # how many were given
    untraced: list[int]  # those that no row had, counted from 1
    position: Position
    found: list[Found]
    beyond_reach: list[str]
    number: int | None = None  # None if nothing was changed
    finished_at: datetime | None = None


@dataclass(frozen=True)
class Erasure:
    """One use of the command. Erasures are numbered from 1."""

    subjects: tuple[Subject, ...]
    receipt: ErasureReceipt
    began_at: datetime


@dataclass(frozen=True)
class Erasures:
    """All that a job must know of them to plan its commits."""

    latest: dict[str, int] = field(default_factory=dict)  # each table's last one
    rewriting: Position | None = None  # before this, the log has only a part of some rows' changes
    is_finished: bool = True  # the last one

    @property
    def count(self) -> int:
        return max(self.latest.values(), default=0)

    def is_rewriting(self, table: str) -> bool:
        return self.rewriting is not None and self.latest.get(table) == self.count


def index(log: Log) -> Erasures:
    return log.read(Erasures, _INDEX) or Erasures()


def last_in(mark: Watermark, log: Log) -> int:
    """The number of the last one of this log whose rows a sink's table is without."""
    log_id, number = mark.last_erasure
    return number if log_id == log.identity.id else 0


def read(log: Log, number: int) -> Erasure:
    if (erasure := log.read(Erasure, _path(number))) is None:
        raise damaged(log.store, _path(number), "missing")
    return erasure


def tables_since(log: Log, start: Position) -> set[str]:
    """Those that may have had changes from here on erased."""
    latest = index(log).latest
    recent = {n for n in set(latest.values()) if read(log, n).receipt.position > start}
    return {name for name, number in latest.items() if number in recent}


def begin(log: Log, erasure: Erasure) -> None:
    """Record an erasure. From here on it is finished by whoever comes next."""
    old = index(log)
    number, tables = old.count + 1, (name for each in erasure.subjects for name in each.tables)
    log.put(_path(number), replace(erasure, receipt=replace(erasure.receipt, number=number)))
    latest = old.latest | dict.fromkeys(tables, number)
    log.put(_INDEX, Erasures(latest, erasure.receipt.position, is_finished=False))


def end_rewriting(log: Log) -> None:
    log.put(_INDEX, replace(index(log), rewriting=None))


def finish(log: Log, erasure: Erasure, hash_key: str | None) -> None:
    old = index(log)
    subjects = tuple(each.without_values(hash_key) for each in erasure.subjects)
    log.put(_path(old.count), replace(erasure, subjects=subjects))
    log.put(_INDEX, replace(old, is_finished=True))


def receipt_path(number: int) -> str:
    return f"erasures/{number:06}.txt"


def _path(number: int) -> str:
    return f"erasures/{number:06}.json"
