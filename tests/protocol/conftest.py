"""Real bytes from both plugins."""

from dataclasses import dataclass

import pytest

from airflow_provider_pglogical import PgLogical, PgOutput
from airflow_provider_pglogical.protocol.startup import Agreement
from airflow_provider_pglogical.source.transports import peek_call

WORK = """
    INSERT INTO t VALUES (1, 'é', repeat('x', 3000), 1.5), (2, '', NULL, NULL);
    UPDATE t SET n = 2; UPDATE t SET id = 3 WHERE id = 1; DELETE FROM t WHERE id = 2; TRUNCATE t;
"""
PLUGINS = {
    "pgoutput": PgOutput(),
    "pgoutput-binary": PgOutput(binary=True),
    "pglogical": PgLogical(),
    "pglogical-binary": PgLogical(binary=True),
}


@dataclass
class Sample:
    agreement: Agreement
    messages: list[bytes]
    width = 4

    def first(self, kind):
        return next(message for message in self.messages if message.startswith(kind))


_samples = {}


@pytest.fixture
def take_sample(make_rig):
    """Each plugin's is taken once, for all tests."""

    def take(plugin):
        rig = make_rig(plugin=plugin)
        rig.start("""
            CREATE TABLE t (id int PRIMARY KEY, v text, big text, n numeric);
            ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
        """)
        rig.sql(f"BEGIN; {WORK} COMMIT;")
        agreement = rig.log.head().agreement
        rows = rig.query(f"SELECT data FROM {peek_call(rig.name, agreement, None, None)}")
        return Sample(agreement, [data for (data,) in rows])

    def cached(plugin):
        if repr(plugin) not in _samples:
            _samples[repr(plugin)] = take(plugin)
        return _samples[repr(plugin)]

    return cached


@pytest.fixture(params=PLUGINS)
def sample(request, take_sample):
    return take_sample(PLUGINS[request.param])
