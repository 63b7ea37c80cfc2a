"""Connections to clouds, and logins that do not last."""

import base64
import json
import os
import re
import secrets
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import boto3
import pytest
from airflow.sdk import Connection

from airflow_provider_pglogical import IcebergSink, PglogicalError
from airflow_provider_pglogical.bound_pipeline import open_log
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.hooks.connections import AirflowConnections
from airflow_provider_pglogical.log import clients
from airflow_provider_pglogical.log import store as stores
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.plan import credentials
from airflow_provider_pglogical.plan.job_specs import Secrets
from airflow_provider_pglogical.sinks.iceberg.access import IcebergAccess
from airflow_provider_pglogical.sinks.iceberg.arrow.storage import Storage
from airflow_provider_pglogical.source.snapshot.copying import Copying
from airflow_provider_pglogical.steps import check, drop, setup
from dev import catalogs, environments, services, tools
from dev.postgres import Server
from tests.sinks.test_contract import SWAP, TOASTED
from tests.support.airflow import command, environment, write_file

KEY = base64.b64encode(b"key").decode()
KEYS = {"access_key_id": "a", "secret_access_key": "b", "region": "us-east-1"}
BLOB = "https://acme.blob.core.windows.net"


class One(AirflowConnections):
    """The same connection, whatever the id."""

    def __init__(self, conn_type, extra=(), **fields):
        self.connection = Connection(
            conn_id="c", conn_type=conn_type, extra=json.dumps(dict(extra)), **fields
        )

    def find(self, conn_id):
        return self.connection


@pytest.mark.parametrize(
    ("connections", "options"),
    [
        (One("wasb", login="acme", password=KEY), {"account_name": "acme", "account_key": KEY}),
        (
            One("wasb", {"shared_access_key": KEY, "tenant_id": "", "sas_token": ""}, host=f"{BLOB}/"),
            {"account_name": "acme", "account_key": KEY, "endpoint": BLOB},
        ),
        (
            One("wasb", {"extra__wasb__sas_token": f"{BLOB}/?sv=1&sig=s"}),
            {"account_name": "acme", "sas_key": "sv=1&sig=s", "endpoint": BLOB},
        ),
        (
            One("wasb", {"connection_string": f"DefaultEndpointsProtocol=https;AccountName=acme;AccountKey={KEY};"}),
            {"account_name": "acme", "account_key": KEY},
        ),
        (
            One("wasb", {"connection_string": f"AccountName=acme;AccountKey={KEY};EndpointSuffix=core.chinacloudapi.cn"}),
            {"account_name": "acme", "account_key": KEY, "endpoint": "https://acme.blob.core.chinacloudapi.cn"},
        ),
        (
            One("adls", {"tenant_id": "t"}, host="acme", login="app", password="s"),
            {"account_name": "acme", "tenant_id": "t", "client_id": "app", "client_secret": "s"},
        ),
        (
            One("azure", {"tenantId": "t", "subscriptionId": "x"}, login="app", password="s"),
            {"tenant_id": "t", "client_id": "app", "client_secret": "s"},
        ),
        (
            One("wasb", {"account_name": "acme", "account_key": KEY}),
            {"account_name": "acme", "account_key": KEY},
        ),
    ],
)  # fmt: skip
def test_azures_usual_fields(connections, options):
    assert connections.storage("c") == options
    store = Store("abfss://lake@acme.dfs.core.windows.net/log", options)
    assert options.items() <= store._client.config.items()  # which asks no server


def test_googles_usual_fields(tmp_path):
    key = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
    key["gcs_base_url"] = "http://127.0.0.1:1"
    (file := tmp_path / "key.json").write_text(json.dumps(key))
    form = {"project": "p", "scope": "", "num_retries": 5, "is_anonymous": False, "key_path": None}
    for extra in (
        {"keyfile_dict": key},
        {"keyfile_dict": json.dumps(key)},
        {"key_path": str(file)},
    ):
        options = One("google_cloud_platform", form | extra).storage("c")
        assert Store("gs://lake/log", options)._client.config["service_account_key"] == json.dumps(
            key
        )


@pytest.mark.parametrize(
    ("connections", "message"),
    [
        (
            One("google_cloud_platform", {"key_secret_name": "k"}),
            "Give it key_path or keyfile_dict",
        ),
        (One("google_cloud_platform", {"key_path": "/no/key.json"}), "cannot be read"),
        (
            One("aws", {"endpoint_url": "http://127.0.0.1:1\n"}),
            "endpoint .* a line break at one end",
        ),
        (One("aws", login="a ", password="b"), "access_key_id of connection 'c' has a blank"),
        (One("aws", {"role_arn": "arn"}), "pip install apache-airflow-providers-amazon"),
        (One("generic", KEYS | {"endpont": "http://127.0.0.1:1"}), "does not know: .*endpont"),
    ],
)
def test_what_cannot_be_used_is_named(connections, message):
    with pytest.raises(PglogicalError, match=message):
        open_log("s3://lake/log", "c", connections).store._client  # noqa: B018


def test_an_aws_connection_gives_a_catalog_its_keys():
    extra = {"region_name": "eu-west-1", "service_config": {"glue": {"endpoint_url": "http://g"}}}
    properties = One("aws", extra | {"glue.id": "7"}, login="a", password="b").properties("c")
    assert properties == {
        "client.region": "eu-west-1",
        "glue.endpoint": "http://g",
        "glue.id": "7",
        **{f"{user}.access-key-id": "a" for user in ("s3", "client", "rest")},
        **{f"{user}.secret-access-key": "b" for user in ("s3", "client", "rest")},
    }


class Empty(BaseHTTPRequestHandler):
    """An S3 with nothing in it, which notes whose keys sign each request."""

    def do_GET(self):
        self.server.requests.append(f"{self.path}\n{self.headers}")
        if key := re.search(r"Credential=(\w+)", self.headers.get("Authorization", "")):
            self.server.keys.append(key[1])
        self.send_error(next(self.server.statuses, 404))

    do_HEAD = do_GET

    def do_POST(self):
        """Azure's login, whose token is the client's secret."""
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        token = {"access_token": form.get("client_secret", "ambient"), "expires_in": 3600}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(token).encode())


@pytest.fixture
def empty_s3():
    with ThreadingHTTPServer(("127.0.0.1", 0), Empty) as server:
        server.keys, server.requests, server.statuses = [], [], iter(())
        server.start = threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start
        yield server
        server.shutdown()


def test_a_connections_credentials_are_not_mixed_with_the_environments(
    empty_s3, monkeypatch, tmp_path
):
    empty_s3.start()
    url = f"http://127.0.0.1:{empty_s3.server_port}"
    (file := tmp_path / "token").write_text("ambient")
    ambient = dict.fromkeys(
        ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"], "ambient"
    )
    ambient |= {"AZURE_STORAGE_TOKEN": "ambient", "AZURE_STORAGE_ACCOUNT_KEY": KEY}
    ambient |= {"AZURE_CLIENT_ID": "c", "AZURE_TENANT_ID": "t", "AZURE_AUTHORITY_HOST": url}
    ambient |= dict.fromkeys(
        ["AZURE_FEDERATED_TOKEN_FILE", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS"],
        str(file),
    )
    for name, value in ambient.items():
        monkeypatch.setenv(name, value)
    azure = {"account_name": "acme", "endpoint": url}
    google = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
    google = {"service_account_key": json.dumps(google | {"gcs_base_url": url}), "allow_http": True}
    for uri, options, sign in [
        ("s3://lake/log", KEYS | {"endpoint": url}, "Credential=a/"),
        ("s3://lake/log", KEYS | {"endpoint": url, "session_token": "own"}, "token: own"),
        ("az://lake/log", azure | {"account_key": KEY}, "SharedKey acme:"),
        ("az://lake/log", azure | {"sas_key": "sv=1&sig=own"}, "sig=own"),
        (
            "az://lake/log",
            azure | {"tenant_id": "t", "client_id": "app", "client_secret": "own"},
            "Bearer own",
        ),
        ("gs://lake/log", google, "/lake/log"),
    ]:
        assert Store(uri, options).get("x") is None
        assert sign in empty_s3.requests[-1]
        assert "ambient" not in empty_s3.requests[-1]
    assert ambient.items() <= os.environ.items()
    Store("s3://lake/log", {"endpoint": url}).get("x")
    assert "token: ambient" in empty_s3.requests[-1]


@pytest.mark.parametrize(
    ("storage", "catalog", "key", "token"),
    [
        (KEYS, {}, "a", None),
        ({f"aws_{k}": v for k, v in (KEYS | {"token": "own"}).items()}, {}, "a", "own"),
        (KEYS | {"session_token": "own"}, {"s3.access-key-id": "c", "s3.secret-access-key": "d"}, "c", None),
        (KEYS, {"client.access-key-id": "c", "client.secret-access-key": "d", "client.session-token": "e"}, "a", None),
    ],
)  # fmt: skip
def test_nor_are_a_lakes(empty_s3, monkeypatch, storage, catalog, key, token):
    empty_s3.start()
    monkeypatch.setenv("AWS_SESSION_TOKEN", "ambient")
    url = f"http://127.0.0.1:{empty_s3.server_port}"
    sink = IcebergSink(warehouse="s3://lake/w", catalog={"type": "glue", "s3.endpoint": url})
    access = IcebergAccess(sink, "s3://lake/log", Secrets(storage=storage, catalog=catalog))
    assert not Storage(access.properties).new_input("s3://lake/w/x").exists()
    assert set(empty_s3.keys) == {key}
    assert re.findall(r"(?i)security-token: (\w+)", empty_s3.requests[0]) == [token] * bool(token)


@pytest.mark.slow
def test_a_store_that_throttles_is_waited_for(empty_s3):
    empty_s3.start()
    empty_s3.statuses = iter([503] * 6 + [429, 500])
    options = KEYS | {"endpoint": f"http://127.0.0.1:{empty_s3.server_port}"}
    assert Store("s3://lake/log", options).get("x") is None
    assert len(empty_s3.requests) == 9


def test_aws_allow_http_is_obeyed(empty_s3, monkeypatch):
    empty_s3.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{empty_s3.server_port}")
    with pytest.raises(TransientError):
        Store("s3://lake/log", KEYS).get("x")
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    assert Store("s3://lake/log", KEYS).get("x") is None
    assert empty_s3.keys == ["a"]


def test_verify_names_an_authority_or_turns_the_check_off(empty_s3, tmp_path, monkeypatch):
    monkeypatch.setitem(clients.RETRIES, "max_retries", 0)
    pem = tmp_path / "server.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=s3 -days 1"
    request += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    files = ["-keyout", tmp_path / "key", "-out", pem]
    subprocess.run(["openssl", *request.split(), *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem, tmp_path / "key")
    empty_s3.socket = tls.wrap_socket(empty_s3.socket, server_side=True)
    empty_s3.start()

    def read(verify):
        extra = {"endpoint_url": f"https://127.0.0.1:{empty_s3.server_port}", "verify": verify}
        connections = One("aws", extra, login="a", password="b")
        return open_log("s3://lake/log", "c", connections).store.get("x")

    assert (read(str(pem)), read(False), read("false")) == (None, None, None)
    with pytest.raises(TransientError):
        read(True)
    assert len(empty_s3.keys) == 3


def test_a_long_task_asks_for_its_storages_keys_again(empty_s3, monkeypatch):
    empty_s3.start()
    extra = {"endpoint_url": f"http://127.0.0.1:{empty_s3.server_port}"}
    connections = One("aws", extra, login="old", password="b")
    store = open_log("s3://lake/log", "c", connections).store
    connections.connection.login = "new"
    store.get("x")
    monkeypatch.setattr(stores, "RENEWAL_SECONDS", 1e-6)
    store.get("x")
    assert empty_s3.keys == ["old", "new"]


@pytest.mark.slow
def test_a_role_and_a_profile(make_rig):
    rig = make_rig(sinks=[], log_uri="s3://lake/log", storage_conn_id="aws")
    rig.sql(TOASTED)
    (profiles := rig.folder / "profiles").write_text(
        "[lake]\naws_access_key_id = tests\naws_secret_access_key = tests\n"
    )
    with catalogs.moto(rig.folder) as endpoint:
        login = {"aws_access_key_id": "tests", "aws_secret_access_key": "tests"}
        place = {"endpoint_url": endpoint, "region_name": "us-east-1"}
        boto3.client("s3", **login, **place).create_bucket(Bucket="lake")
        role = {"role_arn": "arn:aws:iam::123456789012:role/cdc"}
        role["service_config"] = {"sts": {"endpoint_url": endpoint}}
        for extra in ({"profile_name": "lake"}, login | role):
            rig.uris["aws"] = json.dumps({"conn_type": "aws", "extra": place | extra})
            env = environment(rig) | environments.with_providers()
            env["AWS_SHARED_CREDENTIALS_FILE"] = str(profiles)
            rig.sql(SWAP)
            command("pglogical", "sync", write_file(rig, rig.folder), env=env)
        rig.storage_options = KEYS | {"endpoint": endpoint}
        assert len(rig.changes()) == 3
    assert '"POST / HTTP/1.1" 200' in (rig.folder / "moto.log").read_text()  # AssumeRole


@pytest.mark.slow
def test_the_log_on_azurite(both):
    rig = both
    with services.azurite(rig.folder) as connection_string:
        rig.storage_options = One("wasb", {"connection_string": connection_string}).storage("c")
        rig.configure(log_uri="az://lake/log", storage_conn_id="azure", compact_every=2)
        rig.check(TOASTED)
        rig.check(SWAP + "UPDATE t SET n = 1")
        assert not rig.log.store.create("log.json", b"{}")
        drop.drop(rig.bound)
        assert not rig.files()


@pytest.fixture(scope="module")
def with_passwords(server):
    """The shared server, with one role that needs a password."""
    rules = server.data / "pg_hba.conf"
    rules.write_text("host all rotating 127.0.0.1/32 scram-sha-256\n" + rules.read_text())
    server.script("CREATE ROLE rotating LOGIN SUPERUSER; SELECT pg_reload_conf()")
    return server


def rotate(rig, conn_id, *, tell_airflow=True):
    """Returns the new password."""
    password = secrets.token_hex(8)
    rig.server.query(f"ALTER ROLE rotating PASSWORD '{password}'")
    if tell_airflow:
        database = rig.uris[conn_id].rpartition("/")[2]
        rig.uris[conn_id] = rig.server.uri(database, f"rotating:{password}")
    return password


def test_a_job_outlives_the_password_that_it_was_given(make_rig, with_passwords, monkeypatch):
    monkeypatch.setattr(credentials, "_POLL_SECONDS", 0.02)
    rig = make_rig(with_passwords, sinks=["postgres"])
    launch, known = rig.launcher.launch, True

    def rotating(*job):
        password = rotate(rig, "target", tell_airflow=known)
        launch(*job)
        assert not any(password.encode() in rig.log.store.get(path) for path in rig.files())

    rotate(rig, "target")
    rig.launcher.launch = rotating
    rig.check(TOASTED)
    assert not any(path.startswith("jobs/") for path in rig.files())
    known = False
    with pytest.raises(PglogicalError, match="password authentication failed"):
        rig.sync(SWAP)


def test_a_snapshot_outlives_the_password_that_it_began_with(make_rig, with_passwords, monkeypatch):
    rig, copy = make_rig(with_passwords, sinks=[], snapshot_connections=1), Copying.copy

    def rotating(*arguments):
        rotate(rig, "source")
        return copy(*arguments)

    rotate(rig, "source")
    monkeypatch.setattr(Copying, "copy", rotating)
    rig.sql(TOASTED)
    setup.create(rig.bound)
    assert rig.snapshot().rows == {"public.t": rig.value("SELECT count(*) FROM t")}


@pytest.mark.slow
def test_check_wants_feedback_from_a_standby(make_rig):
    with Server(tools.postgres_bin(17)) as primary:
        rig = make_rig(primary, sinks=[])
        rig.sql(TOASTED + f"CREATE PUBLICATION {rig.name} FOR TABLE t")
        standby = Server(primary.programs, copy_of=primary)
        (standby.data / "standby.signal").touch()
        with standby:
            rig.uris["source"] = standby.uri(rig.name)
            (problem,) = check.check(rig.bound)
            standby.script(problem.partition("standby: ")[2])
            assert check.check(rig.bound) == []
