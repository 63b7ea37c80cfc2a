"""`money` in a PostgreSQL sink whose `lc_monetary` is not the source's."""

from decimal import Decimal

import pytest

from airflow_provider_pglogical import PglogicalError
from airflow_provider_pglogical.steps import verify
from tests.sinks.test_money import abroad, set_locale  # noqa: F401

pytestmark = pytest.mark.slow

OWN = "CREATE TABLE own (id int PRIMARY KEY, m money);"


def test_an_amount_is_worth_what_it_is_in_the_source(make_rig, abroad):  # noqa: F811
    rig = make_rig(abroad, sinks=["postgres"])
    set_locale(rig, "ja_JP")
    rig.target(OWN)
    with pytest.raises(PglogicalError) as caught:
        rig.sync(f"""
            {OWN} INSERT INTO own VALUES (1, 1234);
            CREATE TABLE t (m money PRIMARY KEY, v int); INSERT INTO t VALUES (1234), (-5);
            CREATE TABLE many (id int PRIMARY KEY, m money[]); INSERT INTO many VALUES (1, '{{7}}');
        """)
    many, own = sorted(str(caught.value).splitlines())
    assert "the source's lc_monetary" in many
    rig.target(own.partition("Or run: ")[2])
    rig.sql(f"ALTER DATABASE {rig.name}_target SET lc_monetary = 'ja_JP.UTF-8'")
    rig.sync("UPDATE t SET v = 1; DELETE FROM t WHERE m < 0::money")
    assert rig.target("TABLE t UNION ALL SELECT m, id FROM own") == [(Decimal(1234), 1)] * 2
    assert rig.target("SELECT m[1]::numeric FROM many") == [(Decimal(7),)]
    assert not verify.findings(verify.verify(rig.bound))
