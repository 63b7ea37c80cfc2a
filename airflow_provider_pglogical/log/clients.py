"""obstore's client for a URI in object storage, with its credentials, timeouts and retries."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from obstore.exceptions import UnknownConfigurationKeyError
from obstore.store import from_url

from airflow_provider_pglogical.config.secret_keys import is_secret
from airflow_provider_pglogical.errors import ConfigurationError

# A store that is throttling or restarting gets about half a minute, in pauses with jitter.
RETRIES: Any = {
    "max_retries": 10,
    "retry_timeout": timedelta(minutes=3),
    "backoff": {
        "init_backoff": timedelta(seconds=1),
        "max_backoff": timedelta(seconds=5),
        "base": 3,
    },
}
_ALLOW_HTTP = ("AWS_ALLOW_HTTP", "AZURE_ALLOW_HTTP")
_CLIENT_OPTIONS = ("allow_http", "allow_invalid_certificates", "root_certificate", "proxy_url")
# The variables from which obstore would take credentials, or a part of them.
_CREDENTIALS = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|(SESSION_)?TOKEN|SKIP_SIGNATURE)"
    r"|AZURE_(STORAGE_)?((ACCOUNT|ACCESS|MASTER|SAS)_KEY|(SAS_)?TOKEN|CLIENT_SECRET)"
    r"|AZURE_(FEDERATED_TOKEN_FILE|SKIP_SIGNATURE)"
    r"|(GOOGLE_)?SERVICE_ACCOUNT(_PATH|_KEY)?"
    r"|GOOGLE_(APPLICATION_CREDENTIALS|BEARER_TOKEN|SKIP_SIGNATURE)"
)
_environment_lock = threading.Lock()


def connect(uri: str, given: Mapping[str, Any]) -> Any:
    """Credentials come either from these options or from the environment, never from both."""
    options = dict(given)
    client: Any = {"timeout": timedelta(minutes=10)}
    # Client options of our own take the place of those that obstore finds in the environment.
    allowed = any(os.environ.get(name, "").lower() in ("true", "1") for name in _ALLOW_HTTP)
    client["allow_http"] = allowed or str(options.get("endpoint", "")).startswith("http://")
    if urlsplit(uri).username:  # abfss://container@account, and obstore takes only one
        options.pop("account_name", None)
    client |= {key: options.pop(key) for key in _CLIENT_OPTIONS if key in options}
    has_credentials = any(is_secret(key) or "service_account" in key for key in options)
    try:
        with _environment(without_credentials=has_credentials):
            return from_url(uri, client_options=client, retry_config=RETRIES, **options)
    except UnknownConfigurationKeyError as error:
        raise ConfigurationError(
            f"The connection for {uri} has a field that this storage does not know: "
            f"{str(error).splitlines()[0]} Remove it, or name another storage_conn_id."
        ) from None


@contextlib.contextmanager
def _environment(*, without_credentials: bool) -> Iterator[None]:
    """obstore reads the environment when a client is made, and cannot be told not to."""
    with _environment_lock:
        names = [*filter(_CREDENTIALS.fullmatch, os.environ)] if without_credentials else []
        hidden = {name: os.environ.pop(name) for name in names}
        try:
            yield
        finally:
            os.environ.update(hidden)
