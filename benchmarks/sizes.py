"""How much work each benchmark is given. The defaults share about two hours on two cores."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    changes: int = 10_000_000  # a multiple of 100,000; the other workloads of `shapes` follow it
    tables: int = 200  # that all change
    most_tables: int = 1000  # likewise, for mirrors in Iceberg and PostgreSQL
    quiet_tables: int = 500  # of which few change
    tenants: int = 2000  # that are merged
    changed_tenants: int = 20
    week_windows: int = 2016
    week_changed: int = 50  # tables in each of those windows
    loaded_rows: int = 20_000_000
    large_rows: int = 3_000_000
    small_rows: int = 100_000
    second_windows: int = 20_000  # of one table, a second apart
    first_windows: int = 100
    day_windows: int = 288
    compared_windows: int = 24  # one round of compaction, at its default
    segments: int = 10_000
    sampled_seconds: int = 45
    warm_ups: int = 5
    repeats: int = 3


SIZES = {
    "default": Sizes(),
    "large": Sizes(week_changed=500, large_rows=20_000_000, repeats=5),
    # Shows only that the benchmarks work.
    "tiny": Sizes(
        changes=100_000,
        tables=6,
        most_tables=7,
        quiet_tables=8,
        tenants=30,
        changed_tenants=2,
        week_windows=20,
        week_changed=4,
        loaded_rows=100_000,
        large_rows=100_000,
        small_rows=2000,
        second_windows=40,
        first_windows=4,
        day_windows=4,
        compared_windows=3,
        segments=20,
        sampled_seconds=5,
        warm_ups=1,
        repeats=1,
    ),
}
