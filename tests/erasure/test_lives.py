"""Which traces are erased, against a model that knows whose each of them is."""

import random
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from airflow_provider_pglogical.kernel.erasure import lives
from airflow_provider_pglogical.kernel.erasure.sieve import Sieve, Trace
from airflow_provider_pglogical.log.erasures import LAST, Epochs, Subject
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.steps.erasure.subjects import UNKNOWN_KEY

pytestmark = pytest.mark.no_spark
START, END = Position(1, LSN(0)), Position(1, LSN(100))
SUBJECT = Subject((), 0, *UNKNOWN_KEY, UNKNOWN_KEY, True, END, Epochs(START, datetime.now(UTC), ()))


def story(seed):
    """Rows come, change, swap four keys and go. Each trace is given with the row that left it."""
    chance, rows, born = random.Random(seed), {"a": 0}, 1
    yield 0, Trace((1, 0, LAST), "state", "a", None)
    for lsn in range(1, 30):
        before, last = dict(rows), {}
        for at in ((1, lsn, index) for index in range(chance.randint(1, 4))):
            key, other = chance.sample("abcd", 2)
            if key not in rows:
                rows[key], born = born, born + 1
                yield rows[key], Trace(at, "start", key, None)
            elif other not in rows:
                rows[other] = rows.pop(key)
                yield rows[other], Trace(at, "end", key, None, other)
                yield rows[other], Trace(at, "start", other, None, key)
            elif chance.random() < 0.5:
                yield rows.pop(key), Trace(at, "end", key, None)
            else:
                yield rows[key], Trace(at, "version", key, None)
            last |= dict.fromkeys((key, other))
        for key in last:  # what a history table and soft deletes make of the transaction
            if key in rows:
                kind = "version" if key in before else "first version"
                yield rows[key], Trace((1, lsn, LAST), kind, key, None)
            elif key in before:
                yield before[key], Trace((1, lsn, -1), "version", key, None)


def test_one_version_with_the_value_takes_its_whole_row_and_no_other():
    for seed in range(100):
        owners, traces = map(list, zip(*story(seed), strict=True))
        chosen = random.Random(seed).randrange(len(traces))
        traces[chosen] = replace(traces[chosen], value="it")
        subject = replace(SUBJECT, lives=lives.of(SUBJECT, traces, ()))
        erased = [Sieve(subject, None).erases(each) for each in traces]
        assert erased == [owner == owners[chosen] for owner in owners], seed
