"""Measure the pipeline, and print the rows of docs/performance.md. Sinks are checked throughout."""

import argparse
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial

from benchmarks import (
    age,
    aging,
    erasure,
    first_load,
    flink_cdc,
    handover,
    idle,
    log_costs,
    modes,
    report,
    scaling,
    scattered,
    shapes,
    tables,
    tenants,
    throughput,
    upgrade,
    week,
    window,
)
from benchmarks.rig import Bench
from benchmarks.sizes import SIZES

BENCHMARKS: dict[str, Callable[[Bench], None]] = {
    "throughput": throughput.run,
    "flink": flink_cdc.run,
    "age": age.run,
    "handover": handover.run,
    "scaling": scaling.run,
    "load": first_load.run,
    "modes": modes.run,
    "rewrite": modes.run_rewrite,
    "tables": tables.run,
    "tenants": tenants.run,
    "window": window.run,
    "log": log_costs.run,
    "week": week.run,
    "scattered": scattered.run,
    "day": partial(aging.run, aging.each_five_minutes),
    "aging": partial(aging.run, aging.each_second),
    "upgrade": upgrade.run,
    "erasure": erasure.run,
    "idle": idle.run,
    "transactions": shapes.run_transactions,
    "shapes": shapes.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(BENCHMARKS)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {names}; by default all")
    parser.add_argument("--size", choices=SIZES, default="default")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        parser.error(f"There is no benchmark {unknown[0]!r}. Choose from {names}.")
    failed = []
    with Bench(SIZES[args.size]) as bench:
        for name in args.names or BENCHMARKS:
            began = time.monotonic()
            report.heading(name)
            try:
                BENCHMARKS[name](bench)
            except Exception:
                traceback.print_exc()
                failed.append(name)
            outcome = "failed after" if name in failed else "took"
            print(f"{name} {outcome} {time.monotonic() - began:.0f} s", file=sys.stderr)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
