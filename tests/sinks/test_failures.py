"""An engine's error says whether a retry can help."""

import re

import pyarrow as pa
import pytest
from pyspark.errors.exceptions import connect

from airflow_provider_pglogical import PglogicalError
from airflow_provider_pglogical.plan.failures import failure

VALIDATION = "(org.apache.iceberg.exceptions.ValidationException)"


def test_a_refusal_by_spark_keeps_its_remedy(spark):
    with pytest.raises(Exception, match="UNRESOLVED_COLUMN") as caught:
        spark.sql("SELECT idd FROM range(1)")
    outcome = failure(caught.value)
    assert not outcome.transient
    assert "Did you mean" in outcome.message and "A retry will not help" in outcome.message


@pytest.mark.parametrize(
    ("error", "transient"),
    [
        (connect.AnalysisException("One.\nTwo.\nThree.\n\n  Run this.\n\tat a.Frame"), False),
        (connect.IllegalArgumentException("Run this."), False),
        (connect.UnsupportedOperationException("Run this."), False),
        (connect.SparkConnectGrpcException(f"{VALIDATION} Invalid schema. Run this."), False),
        (
            connect.SparkConnectGrpcException(f"{VALIDATION} Found conflicting files. Run this."),
            True,
        ),
        (connect.AnalysisException("HiveException: Connection refused. Run this."), True),
        (connect.SparkException("Executor lost. Run this."), True),
    ],
)
def test_only_what_may_pass_is_transient(error, transient):
    outcome = failure(error)
    assert (outcome.transient, "will not help" in outcome.message) == (transient, not transient)
    assert "Run this." in outcome.message and "Frame" not in outcome.message


@pytest.mark.parametrize(
    "query",
    [
        "SELECT CAST('7654321x' AS int)",
        "SELECT CAST(7654321 AS tinyint)",
        "SELECT CAST(7654321 AS decimal(3, 1))",
        "SELECT CAST('7654321' || '-x' AS date)",
        "SELECT map(7654321, 1, 7654321, 2)",
    ],
)
def test_a_failure_quotes_no_value_that_spark_refused(spark, query):
    with pytest.raises(Exception, match="7654321") as caught:
        spark.sql(query).collect()
    message = failure(caught.value).message
    assert "7654321" not in message
    assert re.match(r"\[[A-Z_.]+\]: a value was refused", message)


@pytest.mark.parametrize("convert", [int, float, lambda text: pa.array([text]).cast("int8")])
def test_a_failure_quotes_no_value_that_python_refused(convert):
    with pytest.raises(ValueError, match="secret") as caught:
        convert("secret")
    assert "secret" not in failure(caught.value).message


@pytest.mark.parametrize("code", ["P0001", "23514"])
def test_a_failure_quotes_nothing_that_a_trigger_raised(rig, code):
    with (
        pytest.raises(PglogicalError, match=f"as a trigger may.*{code}") as caught,
        rig.bound.source.connect() as connection,
    ):
        connection.execute(
            f"DO $$ BEGIN RAISE 'secret' USING HINT = 'secret', ERRCODE = '{code}'; END $$"
        )
    assert "secret" not in str(caught.value)
