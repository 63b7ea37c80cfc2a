"""Erasing one person by an ordered key, from a table and from one ten times as large."""

import statistics
from collections import defaultdict
from functools import partial
from pathlib import Path

from airflow_provider_pglogical import Pipeline
from airflow_provider_pglogical.steps import erase, sync
from benchmarks import report, timing, workloads
from benchmarks.checks import check
from benchmarks.report import Figure, row
from benchmarks.rig import Bench, Rig

_LAKES = {"iceberg": "Iceberg", "delta": "Delta"}
_Key = tuple[str, int]  # a sink, and the table's rows


def run(bench: Bench) -> None:
    large, small = sizes = bench.sizes.large_rows, bench.sizes.large_rows // 10
    command: dict[_Key, Figure] = {}
    standing, written = defaultdict[_Key, list[float]](list), {}
    with bench.rig() as large_rig, bench.rig() as small_rig:
        rigs, lakes = {large: large_rig, small: small_rig}, dict[_Key, Pipeline]()
        for rows, rig in rigs.items():
            rig.source.script(workloads.filled("people", rows))
            lakes |= {(sink, rows): rig.prepared(sink, sink) for sink in _LAKES}
        for turn in range(bench.sizes.repeats + 1):
            for (sink, rows), lake in sorted(lakes.items()):
                rig, person = rigs[rows], rows * (turn + 1) // (bench.sizes.repeats + 2)
                _leave(rig, lake, person)
                before = _files(rig.folder / sink)
                if turn:
                    erasing = partial(erase.erase, dry_run=False)
                    took = timing.stopwatch(erasing, rig.bound(lake), {"people": "id"}, [person])
                    standing[sink, rows].append(took.value)
                else:
                    flags = ["--table=people", "--column=id", f"--value={person}", "--yes"]
                    command[sink, rows] = rig.command("erase", lake, *flags)
                new = _files(rig.folder / sink) - before
                written[sink, rows] = report.size(sum(size for _, size in new))
                left = erase.erase(rig.bound(lake), {"people": "id"}, [person], dry_run=True)
                assert left.untraced == [1]
        for (_, rows), lake in lakes.items():
            sync.sync(rigs[rows].bound(lake))
            check(rigs[rows], lake)
    for sink, title in _LAKES.items():
        medians = [report.seconds(statistics.median(standing[sink, rows])) for rows in sizes]
        other, work = f"{small:,} rows", f"`erase` of one person among {large:,} rows of {title}"
        row(work, command[sink, large], other, command[sink, small])
        row("The same in a standing Spark session", medians[0], other, medians[1])
        row("Bytes that it writes, log included", written[sink, large], other, written[sink, small])


def _leave(rig: Rig, lake: Pipeline, person: int) -> None:
    rig.source.script(f"DELETE FROM people WHERE id = {person}")
    sync.sync(rig.bound(lake))


def _files(folder: Path) -> set[tuple[Path, int]]:
    return {(file, file.stat().st_size) for file in folder.rglob("*") if file.is_file()}
