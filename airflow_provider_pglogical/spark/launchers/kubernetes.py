"""Hand a job's code and secrets to a driver in a pod, through a Secret that lasts as long as it.

Spark itself would put all settings in a ConfigMap, and need a shared file system for the code.
"""

import base64
import contextlib
import importlib.util
import logging
from collections.abc import Container, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from airflow_provider_pglogical.errors import ConfigurationError, PglogicalError, TransientError
from airflow_provider_pglogical.plan.job_specs import SECRETS_VARIABLE
from airflow_provider_pglogical.spark.launchers import dependencies
from airflow_provider_pglogical.spark.launchers.settings import PY_FILES
from airflow_provider_pglogical.threads import meanwhile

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
    """Raise if Airflow's Kubernetes provider is missing, which the Spark provider's hook needs."""
    package = "airflow.providers.cncf"
    if not (
        importlib.util.find_spec(package) and importlib.util.find_spec(f"{package}.kubernetes")
    ):
        raise ConfigurationError(
            "Spark on Kubernetes needs Airflow's provider for it. Run: pip install "
            "apache-airflow-providers-cncf-kubernetes"
        )


class Namespace:
    """The Secrets of jobs in the namespace that a job's settings name."""

    def __init__(self, master: str, conf: Mapping[str, str]) -> None:
        self._master, self._conf = master, conf
        self._name = conf.get("spark.kubernetes.namespace", "default")

    @contextlib.contextmanager
    def mounted(self, secrets: str, folder: Path) -> Iterator[dict[str, str]]:
        """Put code and secrets in a Secret with the folder's name; yield how pods mount it."""
        script, archive = dependencies.write_code(folder)
        name, code = folder.name, f"{_MOUNT}/{archive.name}"
        files = {file.name: file.read_bytes() for file in (script, archive)}
        self.remove_unused()
        self._create(name, files | {"secrets": secrets.encode()})
        try:
            with meanwhile(partial(self._give_to_pod, name), every=0.5, join=_TIMEOUT):
                yield {
                    f"spark.kubernetes.driver.secrets.{name}": _MOUNT,
                    f"spark.kubernetes.executor.secrets.{name}": _MOUNT,
                    f"spark.kubernetes.driver.secretKeyRef.{SECRETS_VARIABLE}": f"{name}:secrets",
                    f"spark.kubernetes.driver.label.{_POD_LABEL}": name,
                    PY_FILES: f"local://{code}",
                    # Spark puts a local:// archive on the driver's path, but not on executors'.
                    _EXECUTOR_PATH: ":".join(filter(None, [code, self._conf.get(_EXECUTOR_PATH)])),
                }
        finally:
            self._delete(name)

    def remove_unused(self, abandoned: Container[str] = ()) -> None:
        """Delete the Secrets that killed tasks left, unless a driver still runs with one.

        One that no pod mounts may be that of a job which is being submitted. It must be old, or
        named in `abandoned`.
        """
        with _only_logged(f"look for Secrets that killed tasks left in {self._name}", "list"):
            secrets = self._call("list", "secret", label_selector=f"{_MANAGER}=pglogical").items
            has_ended = {
                volume.secret.secret_name: pod.status.phase in ("Succeeded", "Failed")
                for pod in (self._pods("spark-role=driver") if secrets else [])
                for volume in pod.spec.volumes or ()
                if volume.secret
            }
            for each in (secret.metadata for secret in secrets):
                old = datetime.now(UTC) - each.creation_timestamp > _LONGEST_SUBMISSION
                if has_ended.get(each.name, old or each.name in abandoned):
                    self._delete(each.name)

    def _create(self, name: str, files: Mapping[str, bytes]) -> None:
        body = {
            "metadata": {"name": name, "labels": {_MANAGER: "pglogical"}},
            "data": {key: base64.b64encode(data).decode() for key, data in files.items()},
        }
        try:
            self._call("create", "secret", body=body)
        except Exception as error:
            refused = getattr(error, "status", None) in (401, 403, 404)
            raise (PglogicalError if refused else TransientError)(
                f"Could not create a Secret in namespace {self._name} of {self._master}: "
                f"{getattr(error, 'reason', error)}. The job's code and logins travel in one. "
                "Check that the account which submits may create and delete secrets there."
            ) from None

    def _give_to_pod(self, name: str) -> bool:
        """Make the driver's pod the Secret's owner, so that they go together. False if too soon."""
        with _only_logged(f"give the Secret {self._name}/{name} to its pod", "patch"):
            if not (pods := self._pods(f"{_POD_LABEL}={name}")):
                return False
            pod = pods[0].metadata
            owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
            self._call(
                "patch", "secret", name=name, body={"metadata": {"ownerReferences": [owner]}}
            )
        return True

    def _delete(self, name: str) -> None:
        with _only_logged(f"delete the Secret {self._name}/{name}", "delete"):
            self._call("delete", "secret", name=name)

    def _pods(self, selector: str) -> Any:
        return self._call("list", "pod", label_selector=selector).items

    def _call(self, verb: str, kind: str, **arguments: Any) -> Any:
        request = getattr(self._client, f"{verb}_namespaced_{kind}")
        return request(namespace=self._name, _request_timeout=_TIMEOUT, **arguments)

    @cached_property
    def _client(self) -> Any:
        return _api(self._master, self._conf)


@contextlib.contextmanager
def _only_logged(action: str, verb: str) -> Iterator[None]:
    """Turn an error into a warning, since tidying up must fail no job."""
    try:
        yield
    except Exception as error:
        if (verb, getattr(error, "status", None)) != ("delete", 404):
            advice = f"Check that the account which submits may {verb} secrets there."
            logger.warning("Could not %s: %s. %s", action, getattr(error, "reason", error), advice)


def _api(master: str, conf: Mapping[str, str]) -> Any:
    """A client that logs in as `spark-submit` does: by its settings, kubeconfig or its pod."""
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
