"""How the Arrow writer asks a REST catalog, and reaches Azure."""

import base64
import contextlib
import hmac
import json
import pickle
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import pytest
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table.metadata import new_table_metadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER

from airflow_provider_pglogical import IcebergSink
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.sinks.iceberg.arrow.catalog import ServedCatalog, Staged
from airflow_provider_pglogical.sinks.iceberg.arrow.storage import Storage
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from dev import services
from tests.sinks.test_arrow_writer import Lake


class _Answer(BaseHTTPRequestHandler):
    """A catalog with one empty table. Each status in `failures` is the answer to one request."""

    def answer(self):
        server = self.server
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.methods.append(self.command)
        status, body = server.failures.pop(0) if server.failures else 200, server.table
        if status is None:
            server.closing.wait(60)
            return
        if self.path.endswith("/config"):
            body = {"defaults": {}, "overrides": {}}
        if status != 200:
            body = {"error": {"message": "Not now", "type": "Busy", "code": status}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass

    do_GET = do_POST = answer


@pytest.fixture
def rest(tmp_path):
    empty = new_table_metadata(Schema(), PartitionSpec(), UNSORTED_SORT_ORDER, str(tmp_path))
    with ThreadingHTTPServer(("127.0.0.1", 0), _Answer) as server:
        server.methods, server.failures, server.closing = [], [], threading.Event()
        server.table = {
            "metadata-location": f"{tmp_path}/0.metadata.json",
            "metadata": json.loads(empty.model_dump_json()),
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def table_of(server, **more):
    sink = IcebergSink(
        catalog={"type": "rest", "uri": f"http://127.0.0.1:{server.server_port}"} | more
    )
    return ServedCatalog(sink, sink.properties | {"token": "b3arer"}).table("public.t")


def test_a_busy_catalog_is_asked_again_but_a_commit_only_if_it_was_throttled(rest):
    table = table_of(rest)
    rest.methods, rest.failures = [], [503, 200, 429]
    table.publish(Staged((), ()))
    assert rest.methods == ["GET", "GET", "POST", "POST"]
    rest.methods, rest.failures = [], [200, 504]
    with pytest.raises(TransientError, match="Not now"):
        table.publish(Staged((), ()))
    assert rest.methods.count("POST") == 1


def test_a_catalog_that_does_not_answer_is_given_up(rest):
    rest.failures = [None]
    with pytest.raises(TransientError, match="timed out"):
        table_of(rest, **{"rest.client.socket-timeout-ms": "50", "rest.client.max-retries": "0"})


def test_a_task_renews_vended_keys_and_gets_the_catalogs_secret_only_for_that(rest, tmp_path):
    def vend(key, seconds):
        expiry = str(int((time.time() + seconds) * 1000))
        keys = {"s3.access-key-id": key, "s3.session-token-expires-at-ms": expiry}
        rest.table["storage-credentials"] = [{"prefix": str(tmp_path), "config": keys}]

    table = table_of(rest)
    assert b"b3arer" not in pickle.dumps(table.current())
    vend("first", 0)
    storage = pickle.loads(pickle.dumps(table.current().for_task())).io
    assert storage.properties["s3.access-key-id"] == "first"
    for key in ("second", "third"):
        vend(key, 3600)
        storage.new_input(f"{tmp_path}/file")
        assert storage.properties["s3.access-key-id"] == "second"


def account_sas(key):
    fields = {"sp": "rwdlac", "ss": "b", "srt": "sco", "se": "2099-01-01", "sv": "2019-12-12"}
    signed = "tests\n{sp}\n{ss}\n{srt}\n\n{se}\n\n\n{sv}\n".format(**fields)
    signature = hmac.digest(base64.b64decode(key), signed.encode(), "sha256")
    return urlencode(fields | {"sig": base64.b64encode(signature)})


@pytest.mark.slow
def test_a_table_on_azure_is_written_and_maintained_with_a_key_or_a_token(server, tmp_path):
    host, uri = "tests.dfs.core.windows.net", f"jdbc:postgresql://127.0.0.1:{server.port}/postgres"
    with services.azurite(tmp_path) as connection_string:
        account = dict(part.split("=", 1) for part in connection_string.split(";"))
        properties = {
            "jdbc.user": "postgres",
            f"adls.connection-string.{host}": account["BlobEndpoint"],
        }
        logins = {
            "adls.auth.shared-key.account.key": account["AccountKey"],
            "adls.sas-token.tests": account_sas(account["AccountKey"]),
        }
        sink = IcebergSink(
            name="azure",
            warehouse=f"abfss://lake@{host}/w",
            catalog={"type": "jdbc", "uri": uri},
            writer="arrow",
        )
        for text, (key, secret) in zip("ab", logins.items(), strict=True):
            with contextlib.closing(
                ServedCatalog(sink, sink.properties | properties | {key: secret})
            ) as catalog:
                lake = Lake(tmp_path, catalog, **{"history.expire.max-snapshot-age-ms": "0"})
                lake.put([1, 2] if text == "a" else [2], text)
                lake.writer.compact("public.t")
                table = catalog.client.load_table("public.t")
                rows, files = table.scan().to_arrow(), table.io.files_below(table.location())
        assert sorted(rows["text"].to_pylist()) == ["a", "b"]
        assert sum(path.endswith(".parquet") for path in files) == 1


def test_azure_without_a_key_or_a_token_is_left_to_the_sql_writer():
    storage = Storage({"adls.connection-string.tests": "http://127.0.0.1:1/tests"})
    with pytest.raises(UnsupportedError, match="neither a key nor a SAS token"):
        storage.new_input("abfss://lake@tests.dfs.core.windows.net/file")
