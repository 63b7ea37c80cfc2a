"""Fold a base and the changes after it into a newer base, so that their segments can go."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from airflow_provider_pglogical.kernel.decoder import Decoder
from airflow_provider_pglogical.kernel.edit import Edit
from airflow_provider_pglogical.kernel.from_plan import load_of
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.kernel.work import run_alone
from airflow_provider_pglogical.log import bases, erasures
from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.formats import Base, BasePart, LeafCopy
from airflow_provider_pglogical.log.layout import as_text
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.replay import Leaves, Replay, attached_before
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.plan.job_specs import Failure, RebaseJob
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.spark.each_table import each_table
from airflow_provider_pglogical.threads import side_by_side


def run(tasks: Tasks, log: Log, job: RebaseJob, hash_key: str | None) -> dict[str, Failure]:
    tables = table_logs(log)
    outcomes = each_table(
        tables.keys() & job.tables, lambda name: _rebase(tasks, tables[name], job.end, hash_key)
    )
    return {name: failure(error) for name, error in outcomes.items() if error}


def _rebase(tasks: Tasks, table_log: TableLog, end: Position, hash_key: str | None) -> None:
    log, old, definition = table_log.log, table_log.base, table_log.definition
    if old is None or old.position >= end:
        return
    attempt = Attempt(Attempt.new_id(), None, table_log.name, old.snapshot_position, end)
    new = replace(old, definition=definition, position=end, attempt=attempt.id, time=None)
    new = replace(new, replaced_rows=table_log.replaced_rows(end))
    decoder = Decoder(log.store, definition, as_text(definition), hash_key)
    write = partial(_write, tasks, decoder, attempt.id)
    attempt.begin(log)
    if erasures.index(log).is_rewriting(table_log.name):  # one that begins later ends the attempt
        attempt.discard(log)
        return
    if old.leaves is None:
        new = replace(new, parts=tuple(write(Replay(old, table_log.span(old.position, end)), None)))
    else:
        new = _by_leaf(write, table_log, new)
    bases.add(log, new, attempt)


def _by_leaf(
    write: Callable[[Replay, int], list[BasePart]], table_log: TableLog, new: Base
) -> Base:
    """Only the partitions that have changed are written again. The others keep their files."""
    assert table_log.base
    leaves = Leaves(table_log, new.position)
    later = table_log.span(new.position, table_log.head.end).leaf_events
    attached = attached_before(table_log, later)
    known = sorted(filter(leaves.is_known, attached))
    before, after = ({c.attnum for c in each.definition.mirrored} for each in (table_log.base, new))

    def parts_of(leaf: int) -> Iterable[BasePart]:
        for replay in leaves.replays([leaf]):
            # The values of a column that was dropped or excluded must go.
            unchanged = not replay.span and before <= after
            return replay.base.parts if unchanged else write(replay, leaf)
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
    tasks: Tasks, decoder: Decoder, attempt: str, replay: Replay, leaf: int | None
) -> list[BasePart]:
    def stage(edits: Iterable[Edit]) -> list[BasePart]:
        rows = (edit.add for edit in edits)
        return list(bases.write_parts(decoder.store, attempt, decoder.definition, rows, leaf))

    def load(tasks: Tasks, spread: bool) -> list[list[BasePart]]:
        return load_of(decoder, [replay]).run(None, stage, tasks, spread=spread).staged

    return [part for parts in run_alone(tasks, replay.size, load) for part in parts]
