"""Infer members' watermarks from a merged table's rows.

That is for a table that was rolled back, or whose pipeline was dropped with its log and made again.
Each member is then loaded or reconciled, as any table with such a watermark is.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel.edit import Lookup, Reader, StoredRows
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.formats import UNKNOWN, Watermark
from airflow_provider_pglogical.log.layout import Layout, Place
from airflow_provider_pglogical.log.member_pages import Member
from airflow_provider_pglogical.log.shares import Share
from airflow_provider_pglogical.sinks.lake import rollback
from airflow_provider_pglogical.sinks.merged.roster import Roster
from airflow_provider_pglogical.sinks.merged.rows import PIPELINE, SCHEMA, WHOSE, Membership

_NO_RELATION = -1  # so its columns meet the source's by name


def inferred(
    roster: Roster, known: Mapping[str, Member], rows: StoredRows, tasks: Tasks, log_id: str
) -> Roster:
    """`known` are the members that its pages have, if those are still there."""
    assert roster.mark
    assert roster.share
    layout, members = roster.mark.layout, {}
    readers = rows.scan(Lookup(WHOSE, within={PIPELINE: [roster.pipeline]}))
    counts = sum(tasks.each(readers, partial(_count, roster.pipeline)), Counter[str]())
    for schema in known.keys() | counts.keys():
        is_known = schema in known
        mark = known[schema].watermark if is_known else _stand_in(roster.share, layout, schema)
        if layout.typed and mark.log_id == log_id:
            own = partial(Membership(roster.pipeline, mark.layout, layout).stored, rows, 0)
            mark = rollback.inferred([mark], own, went_back=True)
        members[schema] = Member.of(mark, counts[schema])
    return replace(roster, members=members, is_inferred=True)


def _count(pipeline: str, reader: Reader) -> Counter[str]:
    counts = Counter[str]()
    for rows in reader():
        schemas: pa.Array = rows[SCHEMA].filter(pc.equal(rows[PIPELINE], pipeline))
        counts.update({e["values"]: e["counts"] for e in schemas.value_counts().to_pylist()})
    return counts


def _stand_in(share: Share, merged: Layout, schema: str) -> Watermark:
    """A member whose own layout is lost counts as having all the table's columns."""
    own = len(cdc_columns.MEMBER)
    layout = replace(
        merged,
        target=str(Place(merged.target, schema)),
        fields=merged.fields[own:],
        key=merged.key[own:],
        partition_by=merged.partition_by[own:],
        partition_columns=merged.partition_columns[own:],
        relation=_NO_RELATION,
    )
    name = f"a table of schema {schema}"
    return Watermark(
        share.log_id, share.owner, name, share.position, UNKNOWN, 1, layout, has_old_files=False
    )
