"""Fold a base and the changes after it into a newer base, so that their segments can go."""

from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import SparkSession

from airflow_provider_pglogical.decoding.decoder import Decoder
from airflow_provider_pglogical.jobs import session
from airflow_provider_pglogical.jobs.each_table import each_table
from airflow_provider_pglogical.log import bases, layers
from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.formats import Base, BasePart, LeafCopy
from airflow_provider_pglogical.log.history import History, histories
from airflow_provider_pglogical.log.layers import Layer
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.planning.failures import failure
from airflow_provider_pglogical.planning.job_specs import Failure, RebaseJob
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.schema.layout import as_text
from airflow_provider_pglogical.spark import executors
from airflow_provider_pglogical.spark.replay import Replay
from airflow_provider_pglogical.threads import side_by_side


def run(spark: SparkSession, log: Log, job: RebaseJob, hash_key: str | None) -> dict[str, Failure]:
    tables = histories(log)
    session.size_shuffles(spark, max((h.base.size for h in tables.values() if h.base), default=0))
    outcomes = each_table(
        tables.keys() & job.tables, lambda name: _rebase(spark, tables[name], job.end, hash_key)
    )
    return {name: failure(error) for name, error in outcomes.items() if error}


def _rebase(spark: SparkSession, history: History, end: Position, hash_key: str | None) -> None:
    log, old, definition = history.log, history.base, history.definition
    if old is None or old.position >= end:
        return
    attempt = Attempt(Attempt.new_id(), None, history.name, old.snapshot_position, end)
    new = replace(old, definition=definition, position=end, attempt=attempt.id, time=None)
    replay = Replay(spark, Decoder(log.store, definition, as_text(definition), hash_key=hash_key))
    attempt.begin(log)
    if old.leaves is None:
        parts = _write(replay, attempt, Layer(old, history.span(old.position, end)), None)
        new = replace(new, parts=tuple(parts))
    else:
        new = _by_leaf(replay, attempt, history, new)
    bases.add(log, new, attempt)


def _by_leaf(replay: Replay, attempt: Attempt, history: History, new: Base) -> Base:
    """Only the partitions that have changed are written again. The others keep their files."""
    assert history.base
    leaves = layers.Leaves(history, new.position)
    later = history.span(new.position, history.head.end).leaf_events
    attached = layers.attached_before(history, later)
    known = sorted(filter(leaves.is_known, attached))
    before, after = ({c.attnum for c in each.definition.mirrored} for each in (history.base, new))

    def parts_of(leaf: int) -> Iterable[BasePart]:
        for layer in leaves.layers([leaf]):
            # The values of a column that was dropped or excluded must go.
            unchanged = not layer.span and before <= after
            return layer.base.parts if unchanged else _write(replay, attempt, layer, leaf)
        return ()

    def copy_of(leaf: int) -> LeafCopy:
        return LeafCopy(leaf, leaves.held.get(leaf, new).snapshot_position)

    return replace(
        new,
        parts=tuple(part for each in side_by_side(parts_of, known, at_once=4) for part in each),
        leaves=tuple(map(copy_of, known)),
        lacks=tuple(sorted(attached.difference(known))),
    )


def _write(replay: Replay, attempt: Attempt, layer: Layer, leaf: int | None) -> list[BasePart]:
    store, definition, edit = replay.decoder.store, replay.decoder.definition, replay.table(*layer)
    assert edit.add is not None

    def write(batches: Iterable[pa.RecordBatch]) -> list[BasePart]:
        return list(bases.write_parts(store, attempt.id, definition, batches, leaf))

    written = executors.consume(edit.add.select(*edit.record_schema.values), write)
    return [part for task in written for part in task]
