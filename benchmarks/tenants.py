"""Many tenants in merged tables: their first load, and a run in which only a few have changed."""

import contextlib
from dataclasses import replace
from statistics import median_low

from airflow_provider_pglogical import Pipeline, Table
from benchmarks import report
from benchmarks.checks import check_rows
from benchmarks.report import row
from benchmarks.rig import Bench, Rig
from dev.lake import iceberg_table

TABLES, ROWS = 5, 50


def run(bench: Bench) -> None:
    most, changed = bench.sizes.tenants, bench.sizes.changed_tenants
    with contextlib.ExitStack() as stack:
        sides, loads = {}, {}
        for count in (changed, most // 10, most):
            rig = stack.enter_context(bench.rig(max_locks_per_transaction=64 + count // 5))
            sides[count] = rig, prepared(rig, count)
            loads[count] = rig.sync(sides[count][1])
        took: dict[int, list[report.Figure]] = {changed: [], most: []}
        for _ in range(bench.sizes.repeats):  # by turns, so that any other load hits both
            for count, figures in took.items():
                rig, pipeline = sides[count]
                rig.source.script(changes(range(0, count, count // changed)[:changed]))
                figures.append(rig.sync(pipeline))
        for count, (rig, pipeline) in sides.items():
            _check(rig, pipeline, count)
    title = f"{most:,} tenants of {TABLES} tables, merged in Iceberg"
    few, many = (median_low(figures) for figures in took.values())
    row(f"`sync` of {title}, of which {changed} changed", many, f"Only those {changed}", few)
    row(f"The first `sync` of {title}", loads[most], f"{most // 10:,} tenants", loads[most // 10])


def prepared(rig: Rig, count: int, sink: str = "iceberg") -> Pipeline:
    """Every other tenant has its columns in another order."""
    columns = ["id bigint PRIMARY KEY", "amount int", "note text"]
    rig.source.script(
        "\n".join(
            f"CREATE SCHEMA IF NOT EXISTS tenant_{tenant};"
            f"CREATE TABLE tenant_{tenant}.t{table} ({', '.join(columns[:: (-1) ** tenant])});"
            f"INSERT INTO tenant_{tenant}.t{table} (id, amount, note)"
            f" SELECT n, n, md5(n::text) FROM generate_series(1, {ROWS}) n;"
            for tenant in range(count)
            for table in range(TABLES)
        )
    )
    rig.settle()
    merged = Table("tenant_*.*", merge_into="public.*")
    return replace(rig.pipeline("tenants", sink), tables=[merged])


def changes(tenants: range) -> str:
    names = (f"tenant_{tenant}.t{table}" for tenant in tenants for table in range(TABLES))
    return "\n".join(
        f"UPDATE {name} SET amount = amount + 1 WHERE id % 5 = 0;"
        f"INSERT INTO {name} (id) SELECT max(id) + 1 FROM {name};"
        for name in names
    )


def _check(rig: Rig, pipeline: Pipeline, count: int) -> None:
    with rig.source.connect() as source:
        for table in range(TABLES):
            own = (f"SELECT id, amount, note FROM tenant_{n}.t{table}" for n in range(count))
            rows = iceberg_table(rig.lake(pipeline) / f"t{table}").scan().to_arrow_batch_reader()
            check_rows(source, f"({' UNION ALL '.join(own)}) AS merged", rows)
