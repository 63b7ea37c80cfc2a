"""Two tables that would get one name in a sink."""

import re

import pytest

from airflow_provider_pglogical import DeltaSink, IcebergSink, PostgresSink, Table
from airflow_provider_pglogical.config.selection import Selection
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.plan import planner

GLUE = {"type": "glue"}
CAUSES = {"renamed": "rename_to gives", "namespace": "namespace=", "spelling": "letter case"}


def problems(sink, tables, names):
    column = Column(1, "id", 23, "integer", 23, -1)
    definitions = [Definition(name, n, (column,), 1, (1,), ()) for n, name in enumerate(names, 1)]
    return planner.layouts(sink, Selection((Table("*.*"), *tables)), definitions).problems


@pytest.mark.parametrize(
    ("sink", "tables", "names", "cause"),
    [
        (PostgresSink(conn_id="c"), [Table("b.u", rename_to="a.t")], ["a.t", "b.u"], "renamed"),
        (
            DeltaSink(warehouse="/w"),
            [Table("t*.*", rename_to="raw.*_*")],
            ["t1.a_b", "t1_a.b"],
            "renamed",
        ),
        (PostgresSink(conn_id="c", namespace="raw"), [], ["a.t", "b.t"], "namespace"),
        (
            IcebergSink(warehouse="/w", namespace="raw", mode="history"),
            [],
            ["a.t", "b.t"],
            "namespace",
        ),
        (DeltaSink(warehouse="/w"), [], ['a."t u"', 'a."t_x20u"'], "spelling"),
        (IcebergSink(warehouse="s3://w", catalog=GLUE), [], ["a.t", 'a."T"'], "spelling"),
    ],
)
def test_each_cause_has_its_own_advice_and_that_works(sink, tables, names, cause):
    found = problems(sink, tables, names)
    assert list(found) == names
    (message,) = set(found.values())
    assert [name for name, words in CAUSES.items() if words in message] == [cause]
    example = re.search(r"as with (Table\(.*?\))", message)
    mended = [eval(example[1]), *tables] if example else [Table(names[1], rename_to="raw.other")]
    assert not problems(sink, mended, names)
