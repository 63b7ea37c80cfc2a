"""Fold a base and the changes after it into a newer base, so that their segments can go."""

from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import SparkSession

from airflow_provider_pglogical.kernel.decoder import Decoder
from airflow_provider_pglogical.log import bases
from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.formats import Base, BasePart, LeafCopy
from airflow_provider_pglogical.log.layout import as_text
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.replay import Leaves, Replay, attached_before
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.plan.job_specs import Failure, RebaseJob
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.spark import executors, session
from airflow_provider_pglogical.spark.each_table import each_table
from airflow_provider_pglogical.spark.replay import SparkReplay
from airflow_provider_pglogical.threads import side_by_side


def run(spark: SparkSession, log: Log, job: RebaseJob, hash_key: str | None) -> dict[str, Failure]:
    tables = table_logs(log)
    session.size_shuffles(spark, max((h.base.size for h in tables.values() if h.base), default=0))
    outcomes = each_table(
        tables.keys() & job.tables, lambda name: _rebase(spark, tables[name], job.end, hash_key)
    )
    return {name: failure(error) for name, error in outcomes.items() if error}


def _rebase(spark: SparkSession, table_log: TableLog, end: Position, hash_key: str | None) -> None:
    log, old, definition = table_log.log, table_log.base, table_log.definition
    if old is None or old.position >= end:
        return
    attempt = Attempt(Attempt.new_id(), None, table_log.name, old.snapshot_position, end)
    new = replace(old, definition=definition, position=end, attempt=attempt.id, time=None)
    replay = SparkReplay(
        spark, Decoder(log.store, definition, as_text(definition), hash_key=hash_key)
    )
    attempt.begin(log)
    if old.leaves is None:
        parts = _write(replay, attempt, Replay(old, table_log.span(old.position, end)), None)
        new = replace(new, parts=tuple(parts))
    else:
        new = _by_leaf(replay, attempt, table_log, new)
    bases.add(log, new, attempt)


def _by_leaf(replay: SparkReplay, attempt: Attempt, table_log: TableLog, new: Base) -> Base:
    """Only the partitions that have changed are written again. The others keep their files."""
    assert table_log.base
    leaves = Leaves(table_log, new.position)
    later = table_log.span(new.position, table_log.head.end).leaf_events
    attached = attached_before(table_log, later)
    known = sorted(filter(leaves.is_known, attached))
    before, after = ({c.attnum for c in each.definition.mirrored} for each in (table_log.base, new))

    def parts_of(leaf: int) -> Iterable[BasePart]:
        for replay_ in leaves.layers([leaf]):
            # The values of a column that was dropped or excluded must go.
            unchanged = not replay_.span and before <= after
            return replay_.base.parts if unchanged else _write(replay, attempt, replay_, leaf)
        return ()

    def copy_of(leaf: int) -> LeafCopy:
        return LeafCopy(leaf, leaves.held.get(leaf, new).snapshot_position)

    return replace(
        new,
        parts=tuple(part for each in side_by_side(parts_of, known, at_once=4) for part in each),
        leaves=tuple(map(copy_of, known)),
        lacks=tuple(sorted(attached.difference(known))),
    )


def _write(
    replay: SparkReplay, attempt: Attempt, replay_: Replay, leaf: int | None
) -> list[BasePart]:
    store, definition, edit = (
        replay.decoder.store,
        replay.decoder.definition,
        replay.table(*replay_),
    )
    assert edit.add is not None

    def write(batches: Iterable[pa.RecordBatch]) -> list[BasePart]:
        return list(bases.write_parts(store, attempt.id, definition, batches, leaf))

    written = executors.consume(edit.add.select(*edit.record_schema.values), write)
    return [part for task in written for part in task]
