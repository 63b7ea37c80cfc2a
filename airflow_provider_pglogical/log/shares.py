"""What a merged table's watermark says of each pipeline. A change here changes the format."""

from dataclasses import dataclass, field

from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.protocol.lsn import Position


@dataclass(frozen=True)
class Share:
    """One pipeline's part of a merged table."""

    log_id: str
    owner: str
    position: Position  # of its last commit
    commit: int  # counts its commits
    pages: tuple[str, ...]  # the files of its log that have its members' watermarks, oldest first
    columns: tuple[str, ...]  # those that its members have
    doubted: int = 0  # the table's commit after which it was rolled back, if the pages predate that


@dataclass(frozen=True)
class Merged:
    """What the watermark of a merged table has in place of one position."""

    shares: dict[str, Share] = field(default_factory=dict)  # by the pipelines' names
    pending: Layout | None = None  # which it must get before any other commit
    erasures: int = 0  # counts the deletions of its earlier versions
