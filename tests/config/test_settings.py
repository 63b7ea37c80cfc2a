"""What follows from the keys of settings: secrets, clouds, and the garbage collector."""

import pytest

from airflow_provider_pglogical import IcebergSink, PglogicalError
from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.plan.ranges import Request
from airflow_provider_pglogical.spark.launchers.settings import names_a_collector
from airflow_provider_pglogical.steps import apply

REST = {"type": "rest", "uri": "https://catalog.example.com"}


@pytest.mark.parametrize(
    "key",
    [
        "token",
        "credential",
        "jdbc.password",
        "s3.secret-access-key",
        "s3.session-token",
        "gcs.oauth2.token",
        "hadoop.fs.s3a.secret.key",
        "header.Authorization",
        "s3.sse.key",
        "adls.connection-string.lake",
    ],
)
def test_a_key_of_a_secret_is_refused(key):
    with pytest.raises(PglogicalError, match="holds a secret"):
        IcebergSink(catalog=REST | {key: "x"})


@pytest.mark.parametrize(
    "key",
    [
        "token-refresh-enabled",
        "token-expires-in-ms",
        "client.credentials-provider",
        "header.X-Iceberg-Access-Delegation",
    ],
)
def test_a_key_that_only_mentions_one_is_stored(key):
    assert serialization.plain(IcebergSink(catalog=REST | {key: "x"}))["catalog"][key] == "x"


def test_a_catalogs_secrets_reach_the_job_but_not_the_log(make_rig):
    sink, seen = IcebergSink(catalog=REST, conn_id="catalog"), []
    rig = make_rig(sinks=[sink])
    rig.properties = lambda conn_id: {"header.Authorization": "pl4nted"}

    def launch(job_uri, secrets, _):
        seen.append(secrets.catalog)
        seen.extend(path for path in rig.files() if b"pl4nted" in rig.log.store.get(path))

    rig.start("CREATE TABLE t (id int PRIMARY KEY)")
    rig.launcher.launch = launch
    with pytest.raises(PglogicalError, match="without a result"):
        apply.apply(rig.bound, sink, Request())
    assert seen == [{"header.Authorization": "pl4nted"}]


@pytest.mark.parametrize(
    ("properties", "clouds"),
    [
        ({"warehouse": "/data/s3.mirror"}, set()),
        ({"uri": "https://catalog.gcp.corp.example"}, set()),
        ({"warehouse": "s3://lake"}, {"aws"}),
        ({"type": "glue"}, {"aws"}),
        ({"rest.signing-name": "s3tables"}, {"aws"}),
        ({"io-impl": "org.apache.iceberg.gcp.gcs.GCSFileIO"}, {"gcp"}),
        ({"warehouse": "abfss://lake@account.dfs.core.windows.net"}, {"azure"}),
    ],
)
def test_clouds(properties, clouds):
    assert IcebergSink(catalog=REST | properties).clouds == clouds


@pytest.mark.parametrize(
    ("conf", "environment", "named"),
    [
        ({}, {"NOTES": "-XX:+UseG1GC"}, False),
        ({"spark.executor.extraJavaOptions": "-XX:+UseG1GC"}, {}, False),
        ({"spark.driver.extraJavaOptions": "-Da=b -XX:+UseG1GC"}, {}, True),
        ({}, {"JAVA_TOOL_OPTIONS": "-XX:+UseZGC"}, True),
        ({}, {"JDK_JAVA_OPTIONS": "@options"}, True),
    ],
)
def test_a_collector_that_the_user_named(conf, environment, named):
    assert names_a_collector(conf, environment) == named
