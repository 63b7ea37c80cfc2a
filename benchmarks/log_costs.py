"""What one changed table costs the log, among many tables and among few."""

import contextlib
import math
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.steps import sync
from benchmarks import report, workloads
from benchmarks.checks import check
from benchmarks.report import Figure, row
from benchmarks.rig import Bench, bytes_in
from benchmarks.tables import FEW

ROWS, WINDOWS = 10, 5
_PAGE = 1000  # names in one answer to a listing, on S3


def run(bench: Bench) -> None:
    count = bench.sizes.quiet_tables
    few, many = _costs(bench, FEW), _costs(bench, count)
    for what, figure in many.items():
        measure = f"{what}: `sync` of one changed table among {count} (mean of {WINDOWS})"
        row(measure, figure, f"Among {FEW}", few[what])


def _costs(bench: Bench, count: int) -> dict[str, Figure]:
    with bench.rig() as rig:
        rig.source.script(workloads.small_tables(count, ROWS))
        pipeline = rig.prepared("copy", "postgres")
        folder = rig.folder / pipeline.name / "log"
        before = bytes_in(folder)
        with _counting() as used:
            for _ in range(WINDOWS):
                rig.source.query(workloads.touch([0]))
                sync.sync(rig.bound(pipeline))
        check(rig, pipeline)
        return {
            "Bytes that the log grows by": report.size((bytes_in(folder) - before) / WINDOWS),
            "Bytes written to the log": report.size(used["written"] / WINDOWS),
            "Requests to the log": report.count(used["requests"] / WINDOWS),
        }


@contextlib.contextmanager
def _counting() -> Iterator[Counter[str]]:
    """The requests of the steps and the driver, as object storage would get them."""
    used, lock = Counter[str](), threading.Lock()
    get, put, create, list_, delete = Store.get, Store.put, Store.create, Store.list, Store.delete

    def note(requests: int = 1, written: int = 0) -> None:
        with lock:
            used.update(requests=requests, written=written)

    def counted_get(*arguments: Any, **options: Any) -> bytes | None:
        note()
        return get(*arguments, **options)

    def counted_put(store: Store, path: str, data: bytes) -> None:
        note(written=len(data))
        put(store, path, data)

    def counted_create(store: Store, path: str, data: bytes) -> bool:
        note(written=len(data))
        return create(store, path, data)

    def counted_list(*arguments: Any, **options: Any) -> object:
        files = list_(*arguments, **options)
        note(max(1, math.ceil(len(files) / _PAGE)))
        return files

    def counted_delete(store: Store, paths: Iterable[str]) -> None:
        doomed = list(paths)
        note(len(doomed))
        delete(store, doomed)

    with contextlib.ExitStack() as patches:
        for each in (counted_get, counted_put, counted_create, counted_list, counted_delete):
            method = each.__name__.removeprefix("counted_")
            patches.enter_context(mock.patch.object(Store, method, each))
        yield used
