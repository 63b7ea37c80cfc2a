"""What a commit has done, for the job's report."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from airflow_provider_pglogical.kernel import events, records
from airflow_provider_pglogical.kernel.events import Operation
from airflow_provider_pglogical.kernel.records import Columns


@dataclass
class Counts:
    """Numbers of changes. A base's rows count as inserts, and a change of key as an update."""

    inserts: int = 0
    updates: int = 0
    deletes: int = 0
    written: int = 0  # rows that were added, changed or removed
    rescued: Counter[int] = field(default_factory=Counter)  # values, by attnum
    skipped: list[str] = field(default_factory=list)  # why some changes could not be read

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        whole = cls()
        for part in parts:
            for name, value in vars(part).items():
                setattr(whole, name, getattr(whole, name) + value)
        return whole

    def count(self, columns: Columns) -> None:
        """Add a batch of events."""
        operations = columns[events.OPERATION].to_numpy()
        moved, deletes = records.flag(columns, events.MOVED, len(operations)), Operation.DELETE
        self.inserts += int(np.sum((operations <= Operation.INSERT) & ~moved))
        self.updates += int(
            np.sum((operations == Operation.UPDATE) | (moved & (operations < deletes)))
        )
        self.deletes += int(np.sum((operations == deletes) & ~moved))
        for attnum in records.rescued_in(columns):
            self.rescued[attnum] += len(operations) - columns[records.rescued(attnum)].null_count
