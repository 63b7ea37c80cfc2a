"""The memory that it takes to plan a new sink, after a week of five-minute windows.

Capturing that many takes too long. One round of windows, in which each table changes once, is
captured, applied and checked. Its manifests are then appended again and again at later LSNs.
Planning reads only manifests, so it does all the work of a real week.
"""

import itertools
import re
from dataclasses import replace

from airflow_provider_pglogical import Pipeline
from airflow_provider_pglogical.log.formats import Manifest
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.steps import capture, sync
from benchmarks import report, workloads
from benchmarks.checks import check
from benchmarks.log_costs import ROWS
from benchmarks.report import Figure, row
from benchmarks.rig import Bench, Rig


def run(bench: Bench) -> None:
    count, changed, windows = (
        bench.sizes.quiet_tables,
        bench.sizes.week_changed,
        bench.sizes.week_windows,
    )
    with bench.rig() as rig:
        rig.source.script(workloads.small_tables(count, ROWS))
        captures = rig.prepared("week")
        log, real = rig.bound(captures).log, []
        for first in range(0, count, changed):
            rig.source.script(workloads.touch(range(first, first + changed)))
            capture.capture(rig.bound(captures))
            real.append(log.head())
        assert all(each.changes == changed * ROWS for each in real)
        sync.sync(rig.bound(copy := rig.pipeline("week", "postgres")))
        check(rig, copy)

        new_sink = rig.pipeline("week", "iceberg")
        early, head = _planning(rig, new_sink, len(real) * changed), log.head()
        for template in itertools.islice(itertools.cycle(real), windows - len(real)):
            assert log.append(head := _after(head, template))
        late = _planning(rig, new_sink, windows * changed)
    work = f"{windows:,} windows that each change {changed} of {count} tables"
    captured = f"The {len(real)} that were captured; the rest repeat their manifests"
    row(
        f"Peak memory of a new sink's task before Spark starts, after {work}",
        late[0],
        captured,
        early[0],
    )
    row(
        "The same, with every table planned, as the driver does",
        late[1],
        f"After {len(real)}",
        early[1],
    )


def _after(previous: Manifest, template: Manifest) -> Manifest:
    shift = previous.end.lsn - template.start.lsn
    tables = {
        name: replace(
            entry,
            earlier=previous.link(name),
            chunks=tuple(
                replace(
                    each, first_lsn=LSN(each.first_lsn + shift), last_lsn=LSN(each.last_lsn + shift)
                )
                for each in entry.chunks
            ),
        )
        for name, entry in template.tables.items()
    }
    end = template.end.at(template.end.lsn + shift)
    return replace(template, number=previous.number + 1, start=previous.end, end=end, tables=tables)


def _planning(rig: Rig, pipeline: Pipeline, chunks: int) -> list[Figure]:
    output = rig.module("planning", pipeline).output
    assert f"\nchunks {chunks}\n" in output, "The plans do not cover every window"
    return [report.size(int(each)) for each in re.findall(r"(?m)^peak (\d+)$", output)]
