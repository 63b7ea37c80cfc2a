"""Reading stored documents."""

import pytest

from airflow_provider_pglogical import DeltaSink, PgLogical, PglogicalError, PgOutput, Table
from airflow_provider_pglogical.config.selection import Selection
from airflow_provider_pglogical.config.serialization import dumps, loads, restore
from airflow_provider_pglogical.log.declarations import Declaration
from airflow_provider_pglogical.log.formats import Break
from airflow_provider_pglogical.plan.job_specs import Secrets


def test_the_members_of_a_union_are_told_apart_by_their_kind_alone():
    for plugin in (PgOutput(), PgLogical()):
        assert restore(PgOutput | PgLogical, {"kind": plugin.kind}) == plugin
    sink = DeltaSink(warehouse="/lake", tables=["a", Table("b")])
    declared = Declaration(Selection((Table("s.*"),)), PgLogical(), (sink,), 1.0, None)
    assert loads(Declaration, dumps(declared)) == declared


def test_equal_texts_and_positions_become_one_object():
    stored = '{"reason": "a reason", "after": "1:0/10", "before": "1:0/20", "unknown": 1}'
    one, other = loads(Break, stored), loads(Break, stored)
    assert one.reason is other.reason and one.earliest is other.earliest


def test_an_unreadable_document_is_not_quoted():
    with pytest.raises(PglogicalError, match="Secrets cannot be read at catalog") as raised:
        restore(Secrets, {"catalog": "pl4nted"})
    assert "pl4nted" not in str(raised.value)
