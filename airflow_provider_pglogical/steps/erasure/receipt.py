"""What an erasure says of itself, before and after."""

from collections.abc import Iterator, Mapping

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.sinks.lake import LakeSink
from airflow_provider_pglogical.kernel.erasure.sieve import Sieve, Trace
from airflow_provider_pglogical.log import snapshot_progress
from airflow_provider_pglogical.log.erasures import ErasureReceipt, Found
from airflow_provider_pglogical.spark.erase import TableFindings
from airflow_provider_pglogical.steps.erasure.finding import LOG, Finding, Hunt
from airflow_provider_pglogical.steps.erasure.subjects import UNKNOWN_KEY
from airflow_provider_pglogical.wording import counted, moment, some


def of(bound: BoundPipeline, finding: Finding, columns: Mapping[str, str]) -> ErasureReceipt:
    count = len(finding.hunts[0].spelt)
    traced = {
        number
        for hunt in finding.hunts
        if (values := {trace.value for each in hunt.traces.values() for trace in each})
        for number, value in enumerate(hunt.subject.values, 1)
        if value in values
    }
    return ErasureReceipt(
        dict(columns),
        count,
        [number for number in range(1, count + 1) if number not in traced],
        finding.files.head.end,
        list(_found(bound, finding)),
        list(dict.fromkeys(_beyond_reach(bound, finding))),
    )


def text(receipt: ErasureReceipt) -> str:
    columns = ", ".join(f"{table}.{column}" for table, column in receipt.columns.items())
    what = f"the rows that have had {counted(receipt.values, 'value')} in {columns}"
    if receipt.finished_at:
        title = f"Erasure {receipt.number}, {moment(receipt.finished_at)}, took {what}"
    else:
        title = f"This would erase {what}"
    lines = [f"{title}, as committed before {receipt.position.lsn}:"]
    for each in receipt.found:
        rows = counted(each.rows, "stored row")
        lines.append(f"- {each.table} in {each.place}: {rows}. {each.loses}".rstrip())
    if receipt.untraced:
        numbers = some([str(number) for number in receipt.untraced], 20)
        lines.append(f"No row has the value with the number {numbers}, in the order given.")
    return "\n".join([*lines, "Beyond its reach:", *(f"- {e}" for e in receipt.beyond_reach)])


def _found(bound: BoundPipeline, finding: Finding) -> Iterator[Found]:
    unfinished = {plan.definition.name for plan in snapshot_progress.plans(bound.log)}

    def count(hunt: Hunt, traces: list[Trace]) -> int:
        erased = filter(Sieve(hunt.subject, finding.hash_key).erases, traces)
        return sum(trace.kind != "end" or trace.other is None for trace in erased)

    for number, hunt in enumerate(finding.hunts):
        name, found = hunt.subject.tables[-1], []
        loses = "Its unfinished snapshot begins again." * (name in unfinished)
        found.append(Found(name, "the log", count(hunt, hunt.traces[LOG]), loses))
        for sink, tables in finding.tables.items():
            is_lake = isinstance(bound.pipeline.sink(sink), LakeSink)
            found += (
                Found(e.target, f"sink {sink}", count(hunt, e.traces), _cost(e, is_lake=is_lake))
                for e in tables
                if e.subject == number
            )
        yield from (each for each in found if each.rows or hunt.subject.is_current)


def _cost(table: TableFindings, *, is_lake: bool) -> str:
    times, refs, are_shared = table.earlier
    if not is_lake:
        return "Cost: a lock for VACUUM FULL."
    if are_shared or not times:
        return ""
    also = f", with the tags and branches {some(list(refs), 20)}" if refs else ""
    versions = counted(len(times), "version")
    return f"Cost: time travel to {versions} since {moment(min(times))}{also}."


def _beyond_reach(bound: BoundPipeline, finding: Finding) -> Iterator[str]:
    pipeline, files = bound.pipeline, finding.files
    yield "The source's own files, backups and logs, and whatever has been made from the sinks."
    for location in pipeline.locations:
        is_bucket = not location.startswith(("/", "file:", "hdfs:"))
        kept = ", and the files that its bucket keeps if it is versioned" * is_bucket
        yield f"Backups and copies of {location}{kept}."
    for each in (each for each in pipeline.sinks if not each.location):
        own = "files of a versioned bucket" if isinstance(each, LakeSink) else "WAL and statistics"
        yield f"The backups, copies and {own} of sink {each.name}."
    for sink, tables in finding.tables.items():
        for table in tables:
            if table.earlier.are_shared:
                yield f"The earlier snapshots of {table.target} in sink {sink}: they are shared."
            if not table.is_searchable:
                yield f"{table.target} in sink {sink}, which has neither that column nor a key."
    for hunt in (each for each in finding.hunts if each.subject.key == UNKNOWN_KEY):
        name = hunt.subject.tables[-1]
        yield f"Changes to {name} that lack the value, since its key is no longer known."
    erased = {name for hunt in finding.hunts for name in hunt.subject.tables}
    if others := sorted(finding.sinks.names - files.head.tables.keys() - erased):
        yield f"The sinks' tables of {some(others, 20)}, which left the pipeline."
    written = {path.removesuffix(".json").partition("/")[2] for path in bound.log.list("receipts")}
    if removed := sorted(written - {sink.name for sink in pipeline.sinks}):
        yield f"The sinks that the pipeline no longer has: {', '.join(removed)}."
    if getattr(pipeline.plugin, "messages", False):
        yield "Logical messages in the log, until they are pruned."
    for path in sorted(files.damaged):
        yield f"The log's damaged file {path}, until it is pruned."
