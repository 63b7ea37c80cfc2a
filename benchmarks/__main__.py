"""Times, peak memory and ratios from one run. Every result is checked against the source."""

import argparse
import contextlib
import tempfile
from pathlib import Path

from benchmarks import shapes, small, throughput
from benchmarks.rig import Rig
from dev.postgres import Server

PARTS = {
    "throughput": throughput.run,
    "scattered": small.scattered,
    "window": small.window,
    "idle": small.idle,
    "shapes": shapes.run,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=10, help="of changes; all parts scale")
    parser.add_argument("--only", action="append", choices=PARTS)
    args = parser.parse_args()
    with Server(max_wal_size="32GB") as source, Server(max_wal_size="32GB") as target:

        @contextlib.contextmanager
        def rigs():
            with tempfile.TemporaryDirectory(prefix="pglogical-bench-") as folder:
                yield (rig := Rig(source, target, Path(folder)))
                rig.close()

        for name in args.only or PARTS:
            PARTS[name](rigs, args.millions)


if __name__ == "__main__":
    main()
