"""Write and sum the rows that the log had at a gap, for `source.snapshot.proof`."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from airflow_provider_pglogical.kernel import work
from airflow_provider_pglogical.kernel.decoder import Decoder
from airflow_provider_pglogical.kernel.edit import Edit
from airflow_provider_pglogical.kernel.from_plan import load_of
from airflow_provider_pglogical.kernel.tasks import InProcess, Tasks, packed
from airflow_provider_pglogical.log import bases
from airflow_provider_pglogical.log.formats import BasePart
from airflow_provider_pglogical.log.layout import as_text
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.replay import Leaves, Replay, whole_table
from airflow_provider_pglogical.log.snapshot_progress import SnapshotPlan
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.plan.job_specs import ProofJob
from airflow_provider_pglogical.postgres.checksums import Checksum
from airflow_provider_pglogical.source.snapshot import logged_rows
from airflow_provider_pglogical.source.snapshot.logged_rows import LoggedRows

logger = logging.getLogger(__name__)

_FIXED_BYTES = 256 << 10  # about as much input as takes the time of a leaf's fixed costs


@dataclass(frozen=True)
class _Rows:
    """The log's counterpart of some of a plan's leaves."""

    plan: SnapshotPlan
    leaves: tuple[int, ...]
    decoder: Decoder
    replays: list[Replay]
    salt: str

    @property
    def size(self) -> int:
        return _FIXED_BYTES + sum(each.size for each in self.replays)

    def write(self, tasks: Tasks, *, spread: bool) -> LoggedRows | str:
        """Or else say what is in the way."""
        name, load = self.plan.definition.name, load_of(self.decoder, self.replays)
        try:
            staged = load.run(None, self._stage, tasks, spread=spread).staged
        except Exception as error:
            return f"{name} cannot be read from the log: {failure(error).message}"
        parts = tuple(part for own, _ in staged for part in own)
        return LoggedRows(name, self.leaves, parts, sum((each for _, each in staged), Checksum()))

    def _stage(self, edits: Iterable[Edit]) -> tuple[list[BasePart], Checksum]:
        table, sums = self.plan.definition, []

        def batches() -> Iterator[pa.RecordBatch]:
            for rows in filter(None, (edit.add for edit in edits)):
                sums.append(logged_rows.checksum(table, rows, self.salt))
                yield rows.select([column.name for column in table.mirrored])

        leaf = self.leaves[0] if len(self.leaves) == 1 else None
        parts = bases.write_parts(self.decoder.store, self.plan.attempt, table, batches(), leaf)
        return list(parts), sum(sums, Checksum())


def run(tasks: Tasks, log: Log, job: ProofJob, hash_key: str | None) -> list[LoggedRows]:
    tables, wanted = table_logs(log), list[_Rows]()
    for plan in job.plans:
        if (table_log := tables.get(plan.definition.name)) and (before := table_log.before_gap):
            decoder = Decoder(log.store, before.definition, as_text(before.definition), hash_key)
            for leaves, replays in _counterparts(before, plan):
                wanted.append(_Rows(plan, leaves, decoder, replays, job.salt))
    small = [each for each in wanted if each.size <= work.ONE_TASK_BYTES]
    shares = packed(small, lambda each: each.size, work.ONE_TASK_BYTES // 2)
    shared = tasks.each(shares, lambda share: [e.write(InProcess(), spread=False) for e in share])
    results = [each for share in shared for each in share]
    results += (e.write(tasks, spread=True) for e in wanted if e.size > work.ONE_TASK_BYTES)
    for problem in (each for each in results if isinstance(each, str)):
        logger.warning("%s", problem)
    return [each for each in results if isinstance(each, LoggedRows)]


def _counterparts(
    before: TableLog, plan: SnapshotPlan
) -> Iterator[tuple[tuple[int, ...], list[Replay]]]:
    """Partitions meet by name. One that is new stands against no rows."""
    assert before.base
    table, end = plan.definition, before.head.end
    if before.base.leaves is None or not (table.partitioned and table.leaves):
        yield tuple(leaf.oid for leaf in table.leaves), whole_table(before, end)
        return
    leaves, oids = Leaves(before, end), {leaf.name: leaf.oid for leaf in before.definition.leaves}
    for leaf in table.leaves:
        yield (leaf.oid,), leaves.replays([oids[leaf.name]] if leaf.name in oids else [])
