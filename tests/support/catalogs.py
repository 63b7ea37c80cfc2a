"""Rigs whose Iceberg tables lie in a catalog, and a gateway that makes a REST catalog a strict one."""

import contextlib
import json
import threading
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from pyiceberg.catalog import load_catalog

from airflow_provider_pglogical import IcebergSink
from airflow_provider_pglogical.config.names import TableName
from dev import catalogs, services
from tests.support.rig import Rig

TOKEN = "b3arer"


class Gateway(ThreadingHTTPServer):
    """Wants a token, and hands out the storage's keys with each table, as hosted catalogs do.

    If strict, it refuses branches and staged creates.
    """

    def __init__(self, upstream, vended, strict):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.client = httpx.Client(base_url=upstream, trust_env=False, timeout=60)
        self.uri, self.vended, self.strict = f"http://127.0.0.1:{self.server_port}", vended, strict
        self.before_commit = self.after_commit = None  # each is called once
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    def relay(self):
        gateway, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(body or "{}")
        refs = {update.get("ref-name", "main") for update in request.get("updates", ())}
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.refuse(401, "NotAuthorizedException")
        if gateway.strict and (request.get("stage-create") or refs - {"main"}):
            return self.refuse(400, "BadRequestException")
        if refs and gateway.before_commit:
            action, gateway.before_commit = gateway.before_commit, None
            action()
        answer = gateway.client.request(self.command, self.path, content=body)
        if refs and gateway.after_commit:
            status, gateway.after_commit = gateway.after_commit, None
            return self.refuse(status, "CommitStateUnknownException")
        content = answer.content
        if b'"table-uuid"' in content:
            content = json.dumps(answer.json() | {"config": gateway.vended}).encode()
        return self.answer(answer.status_code, content)

    def refuse(self, status, kind):
        error = {"error": {"message": "Refused by the gateway", "type": kind, "code": status}}
        self.answer(status, json.dumps(error).encode())

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass

    do_GET = do_HEAD = do_POST = do_DELETE = relay


class Servers(contextlib.ExitStack):
    """MinIO and the catalogs, each started when it is first wanted."""

    def __init__(self, postgres, folder):
        super().__init__()
        self.postgres, self.folder = postgres, folder

    @cached_property
    def s3(self):
        return self.enter_context(services.s3(self.folder))

    @property
    def s3_properties(self):
        names = {"region": "client.region"}
        own = {names.get(k, f"s3.{k.replace('_', '-')}"): value for k, value in self.s3.items()}
        return own | {"s3.path-style-access": "true"}

    @cached_property
    def jdbc(self):
        self.postgres.query(f"CREATE DATABASE {self.folder.name}")
        return f"jdbc:postgresql://127.0.0.1:{self.postgres.port}/{self.folder.name}"

    @cached_property
    def _rest(self):
        backend = {"uri": self.jdbc, "jdbc.user": "postgres", "warehouse": "s3://lake/rest"}
        backend |= {"io-impl": "org.apache.iceberg.aws.s3.S3FileIO", "jdbc.schema-version": "V1"}
        return self.enter_context(catalogs.rest(self.folder, backend | self.s3_properties))

    @cached_property
    def gateways(self):
        both = {"rest": False, "strict": True}
        made = {name: Gateway(self._rest, self.s3_properties, both[name]) for name in both}
        return {name: self.enter_context(contextlib.closing(made[name])) for name in made}

    @cached_property
    def moto(self):
        return self.enter_context(catalogs.moto(self.folder))

    @cached_property
    def hive(self):
        return self.enter_context(catalogs.hive(self.folder))

    def declared(self, kind):
        """A sink's arguments, its connection's properties, and how PyIceberg reads its tables."""
        if kind in ("rest", "strict"):
            catalog = {"type": "rest", "uri": self.gateways[kind].uri}
            return {"catalog": catalog}, {"token": TOKEN}, catalog | {"token": TOKEN}
        if kind == "hive":
            catalog = {"type": "hive", "uri": self.hive}
            return {"catalog": catalog, "warehouse": (self.folder / "lake").as_uri()}, {}, catalog
        sink = {"warehouse": f"s3://lake/{kind}"}
        if kind == "glue":
            catalog = {"type": "glue", "glue.endpoint": self.moto, "client.region": "us-east-1"}
            keys = {"client.access-key-id": "tests", "client.secret-access-key": "tests"}
            return sink | {"catalog": catalog}, keys, catalog | keys | self.s3_properties
        url = self.jdbc.replace("jdbc:postgresql://", "postgresql+psycopg://postgres@")
        reader = {"type": "sql", "uri": url} | self.s3_properties
        sink["catalog"] = {"type": "jdbc", "uri": self.jdbc}
        return sink, {"jdbc.user": "postgres"}, reader


class CatalogRig(Rig):
    """The catalog is shared, so its tables are dropped at the end."""

    def __init__(self, servers, kind, folder, spark, **sink):
        arguments, self.secrets, self._reader = servers.declared(kind)
        sink = IcebergSink(conn_id="catalog", **{"writer": "arrow"} | arguments | sink)
        super().__init__(servers.postgres, folder, spark, sinks=[sink])
        self.servers, self.sink = servers, sink
        if sink.clouds:  # the warehouse is reached with the log's connection
            self.storage_options = servers.s3
            self.configure(storage_conn_id="s3")

    @cached_property
    def catalog(self):
        return load_catalog("iceberg", **self._reader)

    def close(self):
        super().close()
        for namespace in self.catalog.list_namespaces():
            for table in self.catalog.list_tables(namespace):
                self.catalog.drop_table(table)
        self.catalog.close()

    def properties(self, conn_id):
        return self.secrets

    def iceberg(self, table, schema="public"):
        return self.catalog.load_table(tuple(self.sink.table_name(TableName(schema, table))))

    def lake_sql(self, *statements):
        """Through Iceberg's Java library, which is thus the oracle of what PyIceberg wrote."""
        session, prefix = self.spark().newSession(), "spark.sql.catalog.iceberg"
        session.conf.set(prefix, "org.apache.iceberg.spark.SparkCatalog")
        storage = {"io-impl": "org.apache.iceberg.io.ResolvingFileIO"}
        storage |= self.servers.s3_properties if self.sink.clouds else {}
        for key, value in (storage | self.sink.properties | self.secrets).items():
            session.conf.set(f"{prefix}.{key}", value)
        session.sql("USE iceberg.public")
        return [session.sql(statement).collect() for statement in statements][-1]
