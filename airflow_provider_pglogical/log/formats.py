"""Manifests, bases and watermarks, as they are stored. A change here changes the format."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from airflow_provider_pglogical.config.serialization import stored_as
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.shares import Merged
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.protocol.startup import Agreement

FORMAT = 3
_GAPS_KEPT = 10
UNKNOWN = Position(0, LSN(0))  # for `Watermark.unbroken_since`; epochs count from 1
UNRECONCILED = Position(0, LSN(1))  # likewise: its rows are yet to be compared with the log's

# The table joined the pipeline; it was dropped or renamed; the source's history has a gap; changes
# were not kept; or anything else may have altered its rows without a message.
BreakKind = Literal["join", "departure", "gap", "loss", "alteration"]
# A partition was attached; its rows may have changed without a message; it was detached or dropped;
# or it was truncated, and its table was not.
LeafEventKind = Literal["arrival", "alteration", "removal", "truncation"]
# Some rows are the same; all are; or no changes that undid one another can have been made either.
Verdict = Literal["partly equal", "equal", "untouched"]


@dataclass(frozen=True)
class Identity:
    """Whose log this is. It is written before the slot is made, so the slot is never unclaimed."""

    id: str
    pipeline: str
    slot: str
    plugin: str
    created_at: datetime
    owns_slot: bool = True  # false if it was adopted
    owns_publication: bool = True  # or replication set
    owns_node: bool = False


@dataclass(frozen=True, slots=True)
class Extent:
    """An Arrow IPC stream inside a data file."""

    file: str
    offset: int
    length: int
    crc32: int
    rows: int
    size: int  # uncompressed


@dataclass(frozen=True, slots=True)
class Chunk:
    """Changes that share one Relation message, which the stream's metadata holds."""

    extent: Extent
    first_lsn: LSN
    last_lsn: LSN
    inserts: int = 0
    updates: int = 0
    deletes: int = 0
    attnums: tuple[int, ...] | None = None  # of the message's columns; None if DDL hides which
    leaf: int | None = None  # the OID of the relation that they were sent as; format 1 lacks it
    # Where `attnums` are unknown, or hold only from the next base on: those that the columns' names
    # tell, and 0 for the others.
    attnums_by_name: tuple[int, ...] = ()
    key: tuple[int, ...] = ()  # that its changes name their rows by, if not the definition's


@dataclass(frozen=True)
class Truncation:
    """A TRUNCATE of a whole table, at its place among the changes."""

    commit_lsn: LSN
    commit_time: int
    xid: int
    index: int = field(metadata=stored_as("position"))
    ordinal: int
    origin: str | None = None


@dataclass(frozen=True)
class LeafEvent:
    """Something that happened to one partition as a whole, between `earliest` and `latest`.

    Only a truncation is sent, and so has an exact place. After an arrival or an alteration, the
    leaf needs a copy that is no older than `latest`.
    """

    kind: LeafEventKind
    leaf: int
    name: str
    earliest: Position = field(metadata=stored_as("after"))
    latest: Position = field(metadata=stored_as("before"))
    time: datetime  # of a truncation's commit; or else of the capture that noticed it
    reason: str  # only for people
    truncation: Truncation | None = None

    @property
    def needs_copy(self) -> bool:
        return self.kind in ("arrival", "alteration")


@dataclass(frozen=True)
class Former:
    """An earlier definition, which rows that committed before `until` may still have."""

    definition: Definition
    until: LSN


@dataclass(frozen=True, slots=True)
class Break:
    """An event, such as DDL, after which a table's earlier rows and changes no longer add up to it.

    It happened between `earliest` and `latest`. A base taken in between is only known to be later
    if it has the very definition that was seen afterwards.
    """

    reason: str
    earliest: Position = field(metadata=stored_as("after"))
    latest: Position = field(metadata=stored_as("before"))
    definition_digest: str | None = None
    kind: BreakKind = "alteration"

    @property
    def summary(self) -> str:
        return f"Between {self.earliest.lsn} and {self.latest.lsn}, {self.reason.rstrip('.')}."

    @property
    def is_join(self) -> bool:
        """Whether this is only the table's beginning in the log."""
        return self.kind == "join"


@dataclass(frozen=True, slots=True)
class Link:
    """The last earlier segment with changes to a table, and where they end."""

    number: int
    end: Position


@dataclass(frozen=True)
class TableEntry:
    """One table in a manifest: its definition, its last breaks, and its changes in that segment."""

    definition: Definition
    last_break: Break
    former: tuple[Former, ...] = ()
    chunks: tuple[Chunk, ...] = ()
    truncations: tuple[Truncation, ...] = ()
    earlier: Link | None = None
    last_loss: Break | None = None  # of changes that a mirror can do without, or gets otherwise
    leaf_events: tuple[LeafEvent, ...] = ()  # those of this segment
    # Of this segment or earlier: each present leaf's last need of a copy, and the latest removals.
    leaf_breaks: tuple[LeafEvent, ...] = ()
    last_omission: Break | None = None  # of a column from changes, which still name their rows

    @property
    def last_gap(self) -> Break:
        """The last event that made a changelog miss changes."""
        loss = self.last_loss
        return loss if loss and loss.earliest > self.last_break.earliest else self.last_break

    @property
    def changes(self) -> int:
        truncations = len({*self.truncations, *(e.truncation for e in self.leaf_events)} - {None})
        return sum(chunk.extent.rows for chunk in self.chunks) + truncations

    @property
    def last_lsn(self) -> LSN | None:
        lsns = [c.last_lsn for c in self.chunks] + [t.commit_lsn for t in self.truncations]
        return max(lsns + [event.earliest.lsn for event in self.leaf_events], default=None)


@dataclass(frozen=True)
class Prepared:
    """An undecided prepared transaction, which manifests carry forward."""

    xid: int
    extents: tuple[Extent, ...]


@dataclass(frozen=True)
class Negotiation:
    """The last proposal that was put to the plugin, and what came of it."""

    server_version: int
    proposal: Agreement
    agreement: Agreement


@dataclass(frozen=True)
class Relisted:
    """The pipeline's own additions to column lists, during which no table was unpublished."""

    # From `<table's OID>@<xmin of the row that lists it>` to the xmin of the row that first did.
    first_versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """The server, database and slot that a segment was captured from."""

    system_id: str
    timeline: int
    database: str
    slot: str

    def same_database(self, other: "Source") -> bool:
        return (self.system_id, self.database) == (other.system_id, other.database)


@dataclass(frozen=True)
class Misdated:
    """Segments that a fast clock dated. They count as having reached no further than `reached`."""

    first: int
    last: int
    reached: datetime


@dataclass(frozen=True)
class TakenOut:
    """When a table left the pipeline's `tables`. See `source.taken_out`."""

    position: Position
    time: datetime
    followed: bool = True  # the log still keeps its changes


@dataclass(frozen=True)
class Segment:
    """A stored window, apart from its tables.

    Its start is its predecessor's end, unless it opens an epoch.
    """

    number: int
    start: Position
    end: Position
    captured_at: datetime
    reached: datetime  # never decreases, but for `misdated`; see `times`
    source: Source
    next_ordinal: int = 0
    agreement: Agreement | None = None
    dropped: tuple[str, ...] = ()  # followed once, and no longer at the source
    refused: dict[str, str] = field(default_factory=dict)  # listed, but no table: why
    messages: tuple[Chunk, ...] = ()  # Truncate and logical messages, and pglogical's queue
    prepared: tuple[Prepared, ...] = ()
    attempt: str | None = None  # the folder of its data files
    misdated: tuple[Misdated, ...] = ()  # newest first
    # Counts the moves to another server or database, as by a restore or an upgrade. OIDs and
    # attnums mean nothing across those.
    generation: int = 0
    masked: bool = False  # by its definitions; formats 1 and 2 stored protected columns in clear
    taken_out: dict[str, TakenOut] = field(default_factory=dict)  # these are among `departed`


@dataclass(frozen=True)
class Manifest(Segment):
    """A segment with an entry for every table. Format 1 stored it like this."""

    tables: dict[str, TableEntry] = field(default_factory=dict)
    departed: dict[str, TableEntry] = field(default_factory=dict)  # dropped, but not yet pruned

    @property
    def entries(self) -> dict[str, TableEntry]:
        """Of all tables that may have changes here."""
        return self.tables | self.departed

    @property
    def definitions(self) -> dict[str, Definition]:
        return {name: entry.definition for name, entry in self.tables.items()}

    def follows(self, table: str) -> bool:
        """Whether the log has all of a table's changes up to here, whatever has come of them."""
        return table in self.tables or (table in self.taken_out and self.taken_out[table].followed)

    def entry(self, table: str) -> TableEntry | None:
        return self.tables.get(table) or self.departed.get(table)

    @property
    def changes(self) -> int:
        return sum(entry.changes for entry in self.entries.values())

    def link(self, table: str) -> Link | None:
        """The table's last changes, here or earlier."""
        entry = self.entry(table)
        if entry and entry.last_lsn is not None:
            return Link(self.number, self.end.at(entry.last_lsn + 1))
        return entry.earlier if entry else None


@dataclass(frozen=True)
class BasePart:
    """An extent of a base: rows as text, in columns named by attnum."""

    extent: Extent
    low: int | None = None  # of the first key column, if that is an integer
    high: int | None = None
    leaf: int | None = None  # the OID of the leaf that has these rows, if that is known
    clear: tuple[int, ...] | None = None  # the attnums in clear, where some column is protected


@dataclass(frozen=True)
class LeafCopy:
    """A partition that a base holds, and when that was read from the source."""

    leaf: int
    snapshot_position: Position


@dataclass(frozen=True)
class Base:
    """A table's rows at `position`: a snapshot, and the changes that were rebased into it."""

    definition: Definition
    position: Position
    snapshot_position: Position = field(metadata=stored_as("origin"))
    # Of the definition that the snapshot saw.
    snapshot_digest: str = field(metadata=stored_as("origin_digest"))
    attempt: str
    parts: tuple[BasePart, ...]
    leaves: tuple[LeafCopy, ...] | None = None  # None unless the log tells its partitions apart
    lacks: tuple[int, ...] = ()  # partitions that may have had rows, and are left to later copies
    partial: bool = False  # it is such a later copy, and says nothing of the other partitions
    time: datetime | None = None  # when the source was at `position`; format 1 lacks it
    # If a proof made it: the `snapshot_position` of the base from before the gap, and how the rows
    # that the log had at the gap compare with those that this one's snapshot saw.
    continues: Position | None = None
    verdict: Verdict | None = None
    # How many of the table's rows the server had counted as updated or deleted, if that is known.
    replaced_rows: int | None = None

    @property
    def files(self) -> set[str]:
        return {part.extent.file for part in self.parts}

    @property
    def rows(self) -> int:
        return sum(part.extent.rows for part in self.parts)

    @property
    def size(self) -> int:
        return sum(part.extent.size for part in self.parts)


@dataclass(frozen=True)
class ClearColumn:
    """A source column whose clear values a sink's table has been given, under one name."""

    name: str
    relation: int
    attnum: int
    # The changes that had it so, which only a changelog can tell apart.
    since: Position
    until: Position | None = None


@dataclass(frozen=True)
class Watermark:
    """Stored in a sink with a table's rows: the position at which they equal the source."""

    log_id: str
    owner: str  # tells a pipeline that was dropped and made again from another pipeline
    table: str
    position: Position
    # In a mirror, the snapshot that its rows came from. In a changelog, its last gap.
    unbroken_since: Position = field(metadata=stored_as("origin"))
    commit: int  # counts our commits to this table
    # The rest tells a commit, and a plan may number its columns anew: see `modes.unchanged`.
    layout: Layout = field(compare=False)
    format: int = FORMAT
    # The latest time that its rows were given: a mirror's `_cdc_synced_at`, or in a history table
    # the time of a commit. No later one may be earlier.
    latest: datetime | None = None
    # Of an append-only table: by attnum, what its columns were when it last followed its base.
    column_versions: dict[str, str] = field(default_factory=dict)
    clear_columns: tuple[ClearColumn, ...] | None = None  # formats 1 and 2 lack them
    is_erasing: bool = False  # earlier versions have clear values, and are yet to be deleted
    has_old_files: bool = True  # some may be from before format 3, and be faulty
    # Of a changelog of those formats, whose rows may have dropped columns of any name: the names
    # that it has been cleared of.
    cleared_names: tuple[str, ...] | None = None
    gaps: tuple[Break, ...] = ()  # the latest ranges whose changes its past rows lack, and why
    last_erasure: tuple[str, int] = ("", 0)  # whose rows it is without: a log's id, and a number
    merged: Merged | None = None

    def lacking(self, gaps: Iterable[Break]) -> "Watermark":
        """With more gaps. A changelog has rows for them, and a keyed mirror has no past rows."""
        if self.layout.changelog or (
            self.layout.key and self.layout.mode in ("mirror", "metadata")
        ):
            return self
        return replace(self, gaps=(*self.gaps, *gaps)[-_GAPS_KEPT:])

    @property
    def is_unknown(self) -> bool:
        """Whether its writer found the table rolled back, to rows that no watermark describes."""
        return self.unbroken_since == UNKNOWN
