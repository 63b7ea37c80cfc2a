"""Hand a job's code and secrets to a driver in a pod, through a Secret that lasts as long as it.

Spark itself would put all settings in a ConfigMap, and need a shared file system for the code.
"""

import base64
import contextlib
import importlib.util
import logging
import threading
from collections.abc import Container, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from airflow_provider_pglogical.errors import ConfigurationError, PglogicalError, TransientError
from airflow_provider_pglogical.plan.job_specs import SECRETS_VARIABLE
from airflow_provider_pglogical.spark.launchers import dependencies
from airflow_provider_pglogical.spark.launchers.settings import PY_FILES

logger = logging.getLogger(__name__)

_MOUNT = "/opt/pglogical"
SCRIPT = f"local://{_MOUNT}/{dependencies.MAIN.name}"
_LOGIN = "spark.kubernetes.authenticate.submission."
_FILES = {"caCertFile": "ssl_ca_cert", "clientCertFile": "cert_file", "clientKeyFile": "key_file"}
_TIMEOUT = 60
_MANAGER, _POD_LABEL = "app.kubernetes.io/managed-by", "pglogical-secret"
_EXECUTOR_PATH = "spark.executorEnv.PYTHONPATH"
_LONGEST_SUBMISSION = timedelta(hours=3)  # from making a Secret to making the pod that mounts it


def check() -> None:
    """The Spark provider's hook does not start without it."""
    package = "airflow.providers.cncf"
    if not (
        importlib.util.find_spec(package) and importlib.util.find_spec(f"{package}.kubernetes")
    ):
        raise ConfigurationError(
            "Spark on Kubernetes needs Airflow's provider for it. Run: pip install "
            "apache-airflow-providers-cncf-kubernetes"
        )


@contextlib.contextmanager
def mounted(
    master: str, conf: Mapping[str, str], secrets: str, folder: Path
) -> Iterator[dict[str, str]]:
    """Yields the settings with which the pods find both. The Secret is named as the folder is."""
    name, namespace = folder.name, _namespace(conf)
    script, archive = dependencies.write_code(folder)
    files = {file.name: file.read_bytes() for file in (script, archive)}
    files["secrets"] = secrets.encode()
    body = {
        "metadata": {"name": name, "labels": {_MANAGER: "pglogical"}},
        "data": {key: base64.b64encode(data).decode() for key, data in files.items()},
    }
    remove_unused(master, conf)
    api = _api(master, conf)
    try:
        api.create_namespaced_secret(namespace, body, _request_timeout=_TIMEOUT)
    except Exception as error:
        refused = getattr(error, "status", None) in (401, 403, 404)
        raise (PglogicalError if refused else TransientError)(
            f"Could not create a Secret in namespace {namespace} of {master}: "
            f"{getattr(error, 'reason', error)}. The job's code and logins travel in one. Check "
            "that the account which submits may create and delete secrets there."
        ) from None
    ended = threading.Event()
    adoption = threading.Thread(
        target=_give_to_pod, args=(api, namespace, name, ended), daemon=True
    )
    adoption.start()
    code = f"{_MOUNT}/{archive.name}"
    try:
        yield {
            f"spark.kubernetes.driver.secrets.{name}": _MOUNT,
            f"spark.kubernetes.executor.secrets.{name}": _MOUNT,
            f"spark.kubernetes.driver.secretKeyRef.{SECRETS_VARIABLE}": f"{name}:secrets",
            f"spark.kubernetes.driver.label.{_POD_LABEL}": name,
            PY_FILES: f"local://{code}",
            # Spark puts a local:// archive on the driver's path, but not on the executors'.
            _EXECUTOR_PATH: ":".join(filter(None, [code, conf.get(_EXECUTOR_PATH)])),
        }
    finally:
        ended.set()
        adoption.join(_TIMEOUT)
        _delete(api, namespace, name)


def remove_unused(master: str, conf: Mapping[str, str], abandoned: Container[str] = ()) -> None:
    """Delete the Secrets that killed tasks left, unless a driver still runs with one.

    One that no pod mounts may be that of a job which is being submitted. It must be old, or named
    in `abandoned`.
    """
    namespace = _namespace(conf)
    try:
        api = _api(master, conf)
        secrets = api.list_namespaced_secret(
            namespace, label_selector=f"{_MANAGER}=pglogical", _request_timeout=_TIMEOUT
        ).items
        pods = _pods(api, namespace, "spark-role=driver") if secrets else []
    except Exception as error:
        _warn(f"look for Secrets that killed tasks left in {namespace}", "list", error)
        return
    has_ended = {
        volume.secret.secret_name: pod.status.phase in ("Succeeded", "Failed")
        for pod in pods
        for volume in pod.spec.volumes or ()
        if volume.secret
    }
    for each in (secret.metadata for secret in secrets):
        old = datetime.now(UTC) - each.creation_timestamp > _LONGEST_SUBMISSION
        if has_ended.get(each.name, old or each.name in abandoned):
            _delete(api, namespace, each.name)


def _give_to_pod(api: Any, namespace: str, name: str, ended: threading.Event) -> None:
    """Make the driver's pod the Secret's owner once it exists, so that they go together."""
    try:
        while not ended.wait(0.5):
            for pod in _pods(api, namespace, f"{_POD_LABEL}={name}"):
                owner = {"apiVersion": "v1", "kind": "Pod"}
                owner |= {"name": pod.metadata.name, "uid": pod.metadata.uid}
                patch = {"metadata": {"ownerReferences": [owner]}}
                api.patch_namespaced_secret(name, namespace, patch, _request_timeout=_TIMEOUT)
                return
    except Exception as error:
        _warn(f"give the Secret {namespace}/{name} to its pod", "patch", error)


def _pods(api: Any, namespace: str, selector: str) -> Any:
    return api.list_namespaced_pod(
        namespace, label_selector=selector, _request_timeout=_TIMEOUT
    ).items


def _delete(api: Any, namespace: str, name: str) -> None:
    try:
        api.delete_namespaced_secret(name, namespace, _request_timeout=_TIMEOUT)
    except Exception as error:
        if getattr(error, "status", None) != 404:
            _warn(f"delete the Secret {namespace}/{name}", "delete", error)


def _warn(attempt: str, verb: str, error: Exception) -> None:
    logger.warning(
        "Could not %s: %s. Check that the account which submits may %s secrets there.",
        attempt,
        getattr(error, "reason", error),
        verb,
    )


def _namespace(conf: Mapping[str, str]) -> str:
    return conf.get("spark.kubernetes.namespace", "default")


def _api(master: str, conf: Mapping[str, str]) -> Any:
    """Logged in as `spark-submit` is: by its settings, or else by kubeconfig or its own pod."""
    from kubernetes import client, config

    login = client.Configuration()
    try:
        config.load_kube_config(
            context=conf.get("spark.kubernetes.context"), client_configuration=login
        )
    except config.ConfigException:
        with contextlib.suppress(config.ConfigException):
            config.load_incluster_config(login)
    address = master.removeprefix("k8s://")
    login.host = address if "://" in address else f"https://{address}"
    for key, attribute in _FILES.items():
        setattr(login, attribute, conf.get(_LOGIN + key, getattr(login, attribute)))
    token_file = conf.get(f"{_LOGIN}oauthTokenFile")
    token = Path(token_file).read_text().strip() if token_file else conf.get(f"{_LOGIN}oauthToken")
    if not token:
        return client.CoreV1Api(client.ApiClient(login))
    login.api_key, login.refresh_api_key_hook = {}, None
    return client.CoreV1Api(client.ApiClient(login, "Authorization", f"Bearer {token}"))
