"""Cluster mode against a mock of Kubernetes' API, which runs the driver's pod as a process."""

import base64
import hashlib
import json
import os
import subprocess
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from airflow_provider_pglogical import SparkOptions
from airflow_provider_pglogical.spark.launchers import dependencies
from dev import environments
from dev.process import Guarded
from dev.services import SPARK_HOME
from tests.sinks.test_contract import TOASTED
from tests.support.airflow import command, environment, write_file

pytestmark = pytest.mark.slow
MOUNT = "/opt/pglogical"


class Api(ThreadingHTTPServer):
    """It has any number of Secrets, and the newest object of each other kind."""

    daemon_threads = True

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.objects, self.secrets, self.forbidden = folder, {}, {}, set()
        self.other_pods, self.exit_code, self.running = [], None, threading.Lock()
        self.runs_pods = False  # until then, they stay pending
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def run_driver(self):
        """With nothing but what the pod's spec, its ConfigMap and its Secret give it.

        Its executor is a process of its own, which does not inherit the driver's path.
        """
        spec = self.objects["pods"]["spec"]
        (container,) = spec["containers"]
        (volume,) = (m["name"] for m in container["volumeMounts"] if m["mountPath"] == MOUNT)
        (name,) = (v["secret"]["secretName"] for v in spec["volumes"] if v["name"] == volume)
        (mount := self.folder / name).mkdir()
        for file, data in self.secrets[name]["data"].items():
            (mount / file).write_bytes(base64.b64decode(data))
        python = environments.executor_python()
        env = {key: os.environ[key] for key in ("PATH", "JAVA_TOOL_OPTIONS", "SPARK_LOCAL_IP")}
        env |= {"SPARK_HOME": str(SPARK_HOME), "PYSPARK_PYTHON": str(python)}
        env |= {"SPARK_SCALA_VERSION": "2.13", "SPARK_WORKER_DIR": str(self.folder / "work")}
        for variable in container["env"]:
            if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
                env[variable["name"]] = (mount / reference["key"]).read_text()
        lines = self.objects["configmaps"]["data"]["spark.properties"].splitlines()
        kept = [line for line in lines if line.startswith(("spark.submit.py", "spark.executorEnv"))]
        (properties := mount / "spark.properties").write_text(
            "\n".join(kept).replace(MOUNT, str(mount))
        )
        submit = [dependencies.find_program("spark-submit"), "--properties-file", properties]
        submit += ["--master", "local-cluster[1,1,1024]", "--conf", "spark.ui.enabled=false"]
        script, job = container["args"][-2:]
        submit += [script.replace(MOUNT, str(mount)), job]
        return subprocess.run(submit, env=env, cwd=self.folder, timeout=300).returncode

    def pod(self):
        if not self.runs_pods:
            return self.objects["pods"] | {"status": {"phase": "Pending"}}
        with self.running:
            self.exit_code = self.run_driver() if self.exit_code is None else self.exit_code
        container = {"name": "driver", "state": {"terminated": {"exitCode": self.exit_code}}}
        phase = "Failed" if self.exit_code else "Succeeded"
        return self.objects["pods"] | {"status": {"phase": phase, "containerStatuses": [container]}}

    def listed(self, kind, selector):
        key, _, value = selector.partition("=")
        pods = (
            [self.objects["pods"] | {"status": {"phase": "Running"}}]
            if "pods" in self.objects
            else []
        )
        found = self.secrets.values() if kind == "secrets" else pods + self.other_pods
        return [each for each in found if each["metadata"]["labels"].get(key) == value]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def serve(self):
        api, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        namespace, kind, *name = url.path.split("/")[4:]
        allowed = (self.headers["Authorization"], namespace) == ("Bearer t0ken", "cdc")
        if not allowed or kind in api.forbidden:
            return self.answer(403, {"kind": "Status", "code": 403})
        if key := self.headers["Sec-WebSocket-Key"]:
            return self.keep_watching(key)
        if selector := dict(parse_qsl(url.query)).get("labelSelector"):
            return self.answer(200, {"items": api.listed(kind, selector)})
        if self.command == "DELETE":
            del api.secrets[name[0]]
            return self.answer(200, {"kind": "Status", "apiVersion": "v1"})
        if not body:
            return self.answer(200, api.pod())
        document = json.loads(body)
        if kind == "secrets" and name:
            api.secrets[name[0]]["metadata"] |= document["metadata"]
            return self.answer(200, api.secrets[name[0]])
        document["metadata"] |= {"uid": "1", "creationTimestamp": ago(0)}
        if kind == "secrets":
            api.secrets[document["metadata"]["name"]] = document
        else:
            api.objects[kind] = document
        return self.answer(200, document)

    def keep_watching(self, key):
        digest = hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        self.end_headers()
        self.rfile.read(1)
        self.close_connection = True

    def answer(self, status, document):
        content = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve


def ago(hours):
    return f"{datetime.now(UTC) - timedelta(hours=hours):%FT%TZ}"


def leave_a_secret(api, name, hours, phase=None, manager="pglogical"):
    labels = {"app.kubernetes.io/managed-by": manager}
    api.secrets[name] = {
        "metadata": {"name": name, "labels": labels, "creationTimestamp": ago(hours)}
    }
    if phase:
        spec = {"containers": [], "volumes": [{"name": "v", "secret": {"secretName": name}}]}
        metadata = {"labels": {"spark-role": "driver"}}
        api.other_pods.append({"metadata": metadata, "spec": spec, "status": {"phase": phase}})


def test_a_driver_in_a_pod_gets_code_and_logins_from_a_secret_that_does_not_outlast_it(make_rig):
    rig = make_rig(sinks=["postgres"], spark_conn_id="k8s")
    conf = {
        "spark.kubernetes.container.image": "spark",
        "spark.kubernetes.submission.requestTimeout": "300000",
        "spark.kubernetes.submission.waitAppCompletion": "false",
        "spark.kubernetes.authenticate.submission.oauthToken": "t0ken",
        "spark.executorEnv.PYTHONPATH": "/opt/theirs",
    }
    rig.configure(log_uri=f"file://{rig.folder}/log", spark=SparkOptions(conf=conf))
    rig.uris["target"] = rig.uris["target"].replace("postgres@", "postgres:pa55word@")
    rig.sql(TOASTED)
    (temporary := rig.folder / "tmp").mkdir()
    with Api(rig.folder) as api:
        master = f"k8s://http://127.0.0.1:{api.server_port}"
        extra = {"deploy-mode": "cluster", "namespace": "cdc"}
        rig.uris["k8s"] = json.dumps({"conn_type": "spark", "host": master, "extra": extra})
        env = environment(rig) | environments.with_providers()
        env |= {"KUBECONFIG": str(rig.folder / "none"), "TMPDIR": str(temporary)}
        file = write_file(rig, rig.folder)

        api.forbidden = {"secrets"}
        refusal = command("pglogical", "sync", file, env=env, status=1).stderr
        assert "may create and delete secrets" in refusal
        api.forbidden = set()

        task = Guarded(["airflow", "pglogical", "sync", file], rig.folder / "task.log", env=env)
        try:
            owners = task.wait_for(
                lambda: [
                    o
                    for s in api.secrets.values()
                    for o in s["metadata"].get("ownerReferences", ())
                ],
                "an owner",
                200,
            )
            pod = api.objects["pods"]["metadata"]
            assert owners == [{"apiVersion": "v1", "kind": "Pod", "name": pod["name"], "uid": "1"}]
            command("pglogical", "status", file, env=env)
            assert len(api.secrets) == len(list(temporary.glob("pglogical-*"))) == 1
        finally:
            task.kill()
        api.objects.clear()  # as if it had been killed before there was a pod
        command("pglogical", "status", file, env=env)
        assert (api.secrets, list(temporary.glob("pglogical-*"))) == ({}, [])

        leave_a_secret(api, "ended", 0, "Failed")
        leave_a_secret(api, "never-started", 4)
        leave_a_secret(api, "running", 99, "Running")
        leave_a_secret(api, "starting", 0)
        leave_a_secret(api, "foreign", 99, manager="helm")
        api.runs_pods = True
        command("pglogical", "sync", file, env=env)
    rig.assert_equal()
    assert set(api.secrets) == {"running", "starting", "foreign"}
    visible = json.dumps([api.objects[kind] for kind in ("pods", "configmaps")])
    assert "pa55word" not in visible
    assert env["PYSPARK_PYTHON"] not in visible
    assert ":/opt/theirs" in visible
