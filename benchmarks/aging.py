"""Lake tables after many windows, against new ones in their first.

The old and the new table commit and are read by turns, so that a busy machine favours neither.
Times are of the processor, and include the deletion of files in the background.
"""

import contextlib
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean

import duckdb
import duckdb_extensions  # type: ignore[import-untyped]
import numpy as np
import psutil

from benchmarks import report
from benchmarks.aged_table import TARGET, AgedTable, windows
from benchmarks.report import Figure, row
from benchmarks.rig import Bench, bytes_in
from benchmarks.sizes import Sizes

_VECTORS = {"delta.enableDeletionVectors": "true"}
# Each with its format, its properties, and by how much it is smaller than the others.
KINDS: dict[str, tuple[str, dict[str, str], int]] = {
    "Iceberg": ("iceberg", {}, 1),
    "Delta with deletion vectors": ("delta", _VECTORS, 1),
    "Delta": ("delta", {}, 10),  # each window writes all its rows again
}
_UPDATES, _DAY_UPDATES = 100, 1000


def run(measure: Callable[[Sizes, str, Path], None], bench: Bench) -> None:
    for title in KINDS:
        with tempfile.TemporaryDirectory(prefix="pglogical-bench-") as folder:
            measure(bench.sizes, title, Path(folder))


def each_second(sizes: Sizes, title: str, folder: Path) -> None:
    """With no `maintain`."""
    kind, properties, smaller = KINDS[title]
    rows, first = sizes.small_rows // smaller, sizes.first_windows
    old, process = AgedTable(folder / "old", kind, rows, properties), psutil.Process()
    held, commits = [], []
    with contextlib.closing(windows(interval=1)) as clock, old.writer:
        for _ in islice(clock, sizes.second_windows):
            commits.append(_timed(partial(old.update, _UPDATES)))
            held.append((process.memory_info().rss, process.num_fds()))
        both = old, AgedTable(folder / "new", kind, rows, properties)
        turns, reads = [], []
        with _duckdb(folder, kind) as duck, both[1].writer:
            for _ in islice(clock, first):
                turns.append([_timed(partial(each.update, _UPDATES)) for each in both])
                reads.append([_timed(partial(_read, duck, kind, each)) for each in both])
    after = f"{title}, {_UPDATES} of {rows:,} rows a second, after {len(commits):,} windows"
    memory, files = zip(np.max(held[-first:], 0), np.max(held[:first], 0), strict=True)
    for measure, (of_old, of_new) in {
        f"{after}: a commit": [_millis(mean(each)) for each in zip(*turns, strict=True)],
        "A read by DuckDB": [_millis(mean(each)) for each in zip(*reads, strict=True)],
        "The writer's memory": list(map(report.size, memory)),
        "Its open files": list(map(report.count, files)),
    }.items():
        row(measure, of_old, f"The first {first}", of_new)
    slow, median = np.percentile(commits, [99, 50])
    row("The 99th percentile of all those commits", _millis(slow), "The median", _millis(median))
    row("The slowest", _millis(max(commits)), "The median", _millis(median))
    row("Bytes in the table's folder at the end", report.size(bytes_in(old.folder)))


def each_five_minutes(sizes: Sizes, title: str, folder: Path) -> None:
    """With `maintain` at its default."""
    kind, properties, _ = KINDS[title]
    table, stored = AgedTable(folder, kind, sizes.small_rows, properties), []
    with contextlib.closing(windows(interval=300)) as clock, table.writer:
        for number in islice(clock, sizes.day_windows):
            table.update(_DAY_UPDATES)
            if number % sizes.compared_windows == 0:
                table.writer.compact(TARGET)
                stored.append(report.size(bytes_in(table.folder)))
    with _duckdb(folder, kind) as duck:
        _read(duck, kind, table)
    work = f"{sizes.day_windows} five-minute windows of {_DAY_UPDATES:,} updates"
    first = f"After the first {sizes.compared_windows}"
    row(f"{title}: the largest folder in {work}", max(stored), first, stored[0])


def _duckdb(folder: Path, kind: str) -> duckdb.DuckDBPyConnection:
    duck = duckdb.connect(config={"extension_directory": str(folder / "duckdb")})
    for extension in ("avro", kind):
        duckdb_extensions.import_extension(extension, con=duck)
        duck.load_extension(extension)
    return duck


def _read(duck: duckdb.DuckDBPyConnection, kind: str, table: AgedTable) -> None:
    query = f"SELECT count(*), sum(id * qty), sum(length(note)) FROM {kind}_scan(?)"
    count = len(table.qty)
    wanted = count, int(np.arange(count) @ table.qty), 32 * count
    assert duck.execute(query, [str(table.folder)]).fetchall() == [wanted]


def _timed(action: Callable[[], None]) -> float:
    began = time.process_time()
    action()
    return time.process_time() - began


def _millis(seconds: float) -> Figure:
    return Figure(seconds, f"{seconds * 1000:.0f} ms")
