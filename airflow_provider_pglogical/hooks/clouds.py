"""Airflow's connections to AWS, Google Cloud and Azure, as obstore's options."""

import importlib.util
import json
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from airflow.sdk import Connection

from airflow_provider_pglogical.errors import ConfigurationError, TransientError

_BY_AMAZON_PROVIDER = {"role_arn", "profile_name", "assume_role_method"}
_FILES = ("root_certificate", "service_account_key", "google_service_account_key")  # as text
_GOOGLE_IRRELEVANT = {"project", "scope", "num_retries", "key_secret_project_id"}
_GOOGLE_UNSUPPORTED = {"key_secret_name", "credential_config_file", "impersonation_chain"}
_AZURE_IRRELEVANT = {
    "subscriptionId",
    "subscription_id",
    "resource_group",
    "client_secret_auth_config",
}
_AZURE_NAMES = {
    "shared_access_key": "account_key",
    "tenantId": "tenant_id",
    "managed_identity_client_id": "client_id",
    "workload_identity_tenant_id": "tenant_id",
}
_CONNECTION_STRING = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
    "usedevelopmentstorage": "use_emulator",
}


def storage_options(connection: Connection) -> dict[str, Any]:
    """obstore's options. Extras that are not among the type's usual fields go in as they are."""
    # The connection form stores a field that is left empty, and older ones prefixed its name.
    prefix = f"extra__{connection.conn_type}__"
    extra = {k.removeprefix(prefix): v for k, v in connection.extra_dejson.items() if v != ""}
    match connection.conn_type:
        case "aws":
            options = aws_keys(connection) | _aws_client(connection)
        case "google_cloud_platform":
            options = _google(connection, extra)
        case "wasb" | "adls" | "azure" if not any(key.startswith("azure_") for key in extra):
            options = _azure(connection, extra)
        case _:
            options = extra
    for key, value in options.items():
        if isinstance(value, str) and value != value.strip() and key not in _FILES:
            raise ConfigurationError(
                f"The {key} of connection {connection.conn_id!r} has a blank or a line break at "
                "one end. Take that out."
            )
    return {key: value for key, value in options.items() if value not in (None, "")}


def aws_keys(connection: Connection) -> dict[str, str | None]:
    """An `aws` connection's keys and region. A role is assumed anew at each call."""
    extra = connection.extra_dejson
    if not any(extra.get(key) for key in _BY_AMAZON_PROVIDER):
        return {
            "access_key_id": connection.login or extra.get("aws_access_key_id"),
            "secret_access_key": connection.password or extra.get("aws_secret_access_key"),
            "session_token": extra.get("aws_session_token"),
            "region": extra.get("region_name"),
        }
    if importlib.util.find_spec("airflow.providers.amazon") is None:
        raise ConfigurationError(
            f"Connection {connection.conn_id!r} has a role or a profile, which takes Airflow's "
            "Amazon provider. Run: pip install apache-airflow-providers-amazon"
        )
    from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook

    hook = AwsBaseHook(aws_conn_id=connection.conn_id)
    hook.get_connection = lambda _: connection  # a command's hook would not see the database
    try:
        session = hook.get_session(region_name=hook.region_name)
        keys = session.get_credentials().get_frozen_credentials()
    except Exception as error:
        raise TransientError(
            f"Connection {connection.conn_id!r} gave no keys: {error}. Check its role or profile, "
            "and retry."
        ) from None
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "session_token": keys.token,
        "region": session.region_name,
    }


def aws_endpoint(connection: Connection, service: str) -> str | None:
    extra = connection.extra_dejson
    own = extra.get("service_config", {}).get(service, {})
    endpoint: str | None = own.get("endpoint_url", extra.get("endpoint_url"))
    return endpoint


def _aws_client(connection: Connection) -> dict[str, Any]:
    options: dict[str, Any] = {"endpoint": aws_endpoint(connection, "s3")}
    verify = str(connection.extra_dejson.get("verify"))
    if verify.lower() == "false":
        options["allow_invalid_certificates"] = True
    elif verify.lower() not in ("true", "none", ""):
        options["root_certificate"] = _contents(connection, "verify", verify)
    return options


def _google(connection: Connection, extra: dict[str, Any]) -> dict[str, Any]:
    if unsupported := [key for key in sorted(_GOOGLE_UNSUPPORTED) if extra.get(key)]:
        raise ConfigurationError(
            f"Connection {connection.conn_id!r} has {unsupported[0]}, which the log's storage "
            "cannot use. Give it key_path or keyfile_dict, or neither for the platform's identity."
        )
    options = {k: v for k, v in extra.items() if k not in _GOOGLE_IRRELEVANT | _GOOGLE_UNSUPPORTED}
    if key := options.pop("keyfile_dict", None):
        options["service_account_key"] = key if isinstance(key, str) else json.dumps(key)
    if path := options.pop("key_path", None):
        options["service_account_key"] = _contents(connection, "key_path", path)
    if str(options.pop("is_anonymous", "")).lower() == "true":
        options["skip_signature"] = True
    return options


def _azure(connection: Connection, extra: dict[str, Any]) -> dict[str, Any]:
    given = {_AZURE_NAMES.get(k, k): v for k, v in extra.items() if k not in _AZURE_IRRELEVANT}
    if text := given.pop("connection_string", None):
        parts = (part.strip().partition("=") for part in text.split(";"))
        fields = {name.lower(): value for name, _, value in parts}
        if fields.get("endpointsuffix") and fields.get("accountname"):
            protocol = fields.get("defaultendpointsprotocol", "https").lower()
            host = f"{fields['accountname']}.blob.{fields['endpointsuffix']}"
            fields.setdefault("blobendpoint", f"{protocol}://{host}")
        return {ours: fields.get(name) for name, ours in _CONNECTION_STRING.items()} | given
    host = (connection.host or "").rstrip("/")
    options: dict[str, Any] = {}
    if extra.get("tenant_id") or extra.get("tenantId"):
        options = {"client_id": connection.login, "client_secret": connection.password}
    elif connection.conn_type != "azure":
        options = {"account_name": connection.login, "account_key": connection.password}
    if token := given.pop("sas_token", None):  # it may be a whole URL
        host = token.partition("?")[0].rstrip("/") if "://" in token else host
        options["sas_key"] = token.rpartition("?")[2]
    name, dot, domain = (urlsplit(host).hostname or host).partition(".")
    if domain.startswith(("blob.", "dfs.")):
        options["account_name"] = name
        options["endpoint"] = f"https://{name}.blob.{domain.partition('.')[2]}"
    elif "://" in host:
        options["endpoint"] = host
    elif name and not dot and not (connection.conn_type == "wasb" and options.get("account_name")):
        options["account_name"] = name
    return options | given


def _contents(connection: Connection, field: str, path: str) -> str:
    """The text of a file that a connection names, since executors lack this machine's files."""
    try:
        return Path(path).read_text()
    except OSError as error:
        raise ConfigurationError(
            f"Connection {connection.conn_id!r} has {field}={path!r}, which cannot be read: "
            f"{error.strerror}. Put that file on every worker, or correct the path."
        ) from None
