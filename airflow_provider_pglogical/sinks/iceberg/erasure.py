"""What both Iceberg writers say when they delete the snapshots that had a protected column."""

import logging
from collections.abc import Collection

from airflow_provider_pglogical.sinks.iceberg import marks

logger = logging.getLogger(__name__)


def of_users(refs: Collection[str]) -> list[str]:
    """These tags and branches, but for our own."""
    ours = {*marks.branch_commits(refs), *(name for name in refs if name.startswith(marks.KEPT))}
    return sorted(set(refs) - ours)


def warn_of_dropped_refs(table: str, refs: Collection[str]) -> None:
    if theirs := ", ".join(of_users(refs)):
        logger.warning(
            "%s has lost the tags and branches of its earlier versions: %s", table, theirs
        )


def warn_of_kept_snapshots(table: str) -> None:
    logger.warning(
        "%s still has clear values in its earlier snapshots. It has gc.enabled=false, or is a copy "
        "of another table, so those files may be shared. Expire and delete them yourself.",
        table,
    )
