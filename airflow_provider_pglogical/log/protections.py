"""Which relations and columns have been protected, by OID and attnum.

A declaration names tables and columns, and DDL can change those names. This record lets a hash or
an exclusion follow its column, also while the table is not selected.
"""

from dataclasses import dataclass, field, replace

from airflow_provider_pglogical.log.log import Log

_PATH, _MASKED = "protections/relations.json", "protections/masked.json"


@dataclass(frozen=True)
class ProtectedColumn:
    """A column that an entry has hashed or excluded."""

    option: str  # hash_columns or exclude_columns
    name: str  # as the entry has it
    table: str  # the name that the entry matched
    attnum: int  # 0 until it has been looked up by `present_name`
    present_name: str
    former_names: tuple[str, ...] = ()  # under which it was protected before
    was_away: bool = False  # its table has been out of the selection since an entry last covered it


@dataclass(frozen=True)
class ProtectedRelation:
    """A table or a partition that has protected columns, or that `exclude_tables` has kept out."""

    name: str
    columns: tuple[ProtectedColumn, ...] = ()
    excluded_as: str | None = None  # the name that `exclude_tables` matched
    waits_as: str | None = None  # its table's name, while that waits for an entry to be added
    all_columns: tuple[str, ...] = ()  # if it is partitioned, or has just been replaced


@dataclass(frozen=True)
class Protected:
    """What one list of entries has protected."""

    relations: dict[str, ProtectedRelation] = field(default_factory=dict)  # by OID
    matched: tuple[str, ...] = ()  # what has matched at some time, and so is not misspelt


@dataclass(frozen=True)
class Protections:
    """The record, as of the last capture."""

    generation: int = 0  # of the OIDs; see `Segment.generation`
    pipeline: Protected = field(default_factory=Protected)
    excluded_tables: Protected = field(default_factory=Protected)
    sinks: dict[str, Protected] = field(default_factory=dict)
    digest: str = ""  # of the pipeline's protected columns
    changed_at: int = (
        0  # the first segment that has had that digest; 0 if nothing was ever protected
    )


@dataclass(frozen=True)
class Masked:
    """How far `source.protection.rewriting` has come."""

    changed_at: int = 0


def read(log: Log) -> Protections:
    return log.read(Protections, _PATH) or Protections()


def record(log: Log, new: Protections, segment: int) -> None:
    """Call this while the slot is held, before the first segment that goes by `new` is written."""
    if new != (old := read(log)):
        changed_at = old.changed_at if new.digest == old.digest else segment
        log.put(_PATH, replace(new, changed_at=changed_at))


def masked_at(log: Log) -> int:
    """The `changed_at` whose protections all earlier segments have been given."""
    return (log.read_replaceable(Masked, _MASKED) or Masked()).changed_at


def record_masked(log: Log, changed_at: int) -> None:
    log.put(_MASKED, Masked(changed_at))
