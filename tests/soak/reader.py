"""An analyst who joins tables at their published versions. Nothing here uses the product."""

import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyarrow.compute as pc

from tests.soak import lakes

# Each of pgbench's transactions adds the same amount to all of these.
_AMOUNTS = {
    "pgbench_accounts": "abalance",
    "pgbench_tellers": "tbalance",
    "pgbench_history": "delta",
}
_PAUSE_SECONDS = 1


class Reader:
    def __init__(self, rig):
        self.rig, self.sets, self._seen = rig, Counter(), {}

    @contextlib.contextmanager
    def reading(self):
        """Gives the future of its thread, which ends early if it sees a broken transaction."""
        stop = threading.Event()

        def read():
            while not stop.is_set():
                for lake in lakes.among(self.rig, "arrow", "sql", "delta"):
                    stop.wait(_PAUSE_SECONDS)
                    self._look(lake)

        with ThreadPoolExecutor(1) as pool:
            try:
                yield (reading := pool.submit(read))
            finally:
                stop.set()
            reading.result()

    def _look(self, lake):
        found = self._published(lake)
        if found == (earlier := self._seen.get(lake, found[:0])):
            return
        (lsn,) = {row["commit_lsn"] for row in found}
        assert all(row["commit_lsn"] <= lsn for row in earlier), (lake, earlier, found)
        at = {row["table_name"].removeprefix("public."): row["version"] for row in found}

        def column(table, name):
            return lakes.rows(self.rig, lake, f"public/{table}", at[table], columns=[name])[name]

        sums = {t: pc.sum(column(t, c)).as_py() or 0 for t, c in _AMOUNTS.items() if t in at}
        assert len(sums) > 1, f"{lake} publishes only {found}"
        assert len(set(sums.values())) == 1, f"{lake} has the sums {sums} at {found}"
        keys = sorted(column("documents", "id").to_pylist())
        assert keys == [*range(1, 51)], f"{lake} has the documents {keys} at {found}"
        self._seen[lake] = found
        self.sets[lake] += 1

    def _published(self, lake):
        return lakes.rows(self.rig, lake, f"_cdc/{self.rig.name}_versions").to_pylist()
