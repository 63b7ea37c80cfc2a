"""Which windows a continuous capture need not store."""

from datetime import timedelta
from operator import attrgetter

from airflow_provider_pglogical.log.formats import Manifest, TableEntry

# The slot cannot pass what the log has not, so even an empty window is stored after this much.
LONGEST, MOST_WAL_BYTES = timedelta(minutes=1), 256 << 20
_SEGMENT_STATE = attrgetter(
    "source", "agreement", "dropped", "refused", "misdated", "masked", "taken_out"
)
_TABLE_STATE = attrgetter(
    "definition", "former", "last_break", "last_loss", "leaf_breaks", "last_omission"
)


def is_steady(new: Manifest, head: Manifest) -> bool:
    """Whether nothing but rows has changed from one manifest to the next."""
    old = head.entries
    return (
        _SEGMENT_STATE(new) == _SEGMENT_STATE(head)
        and (new.tables.keys(), new.departed.keys()) == (head.tables.keys(), head.departed.keys())
        and all(
            not entry.leaf_events and _TABLE_STATE(entry) == _TABLE_STATE(old[name])
            for name, entry in new.entries.items()
        )
    )


def may_be_skipped(new: Manifest, head: Manifest) -> bool:
    """Whether the next window can as well begin where this steady one does."""
    if new.attempt or new.prepared != head.prepared:
        return False

    def waits(entry: TableEntry) -> bool:  # for the log to pass its DDL
        return max([entry.last_break.latest, *(e.latest for e in entry.leaf_breaks)]) > head.end

    return new.end == head.end or (
        new.captured_at - head.captured_at < LONGEST
        and new.end.lsn - head.end.lsn < MOST_WAL_BYTES
        and not any(map(waits, new.entries.values()))
    )
