"""Iceberg's properties, which users spell as Java does, and how far PyIceberg can obey them.

A catalog property that is not known here leaves the sink to the SQL writer, which obeys them all.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

TYPES = ("hadoop", "rest", "glue", "jdbc", "hive", "nessie", "bigquery")
MODULES = {"glue": "boto3", "jdbc": "sqlalchemy", "hive": "thrift"}  # beside PyIceberg
_CLASSES = {
    "org.apache.iceberg.hadoop.HadoopCatalog": "hadoop",
    "org.apache.iceberg.rest.RESTCatalog": "rest",
    "org.apache.iceberg.aws.glue.GlueCatalog": "glue",
    "org.apache.iceberg.jdbc.JdbcCatalog": "jdbc",
    "org.apache.iceberg.hive.HiveCatalog": "hive",
}
# Both libraries mean the same by these.
_ALIKE = re.compile(
    r"uri|warehouse|prefix|token|credential|scope|audience|resource|oauth2-server-uri|header\..+"
    r"|rest\.(sigv4-enabled|signing-region|signing-name)|glue\.(id|endpoint|skip-archive)"
    r"|client\.region|(client|s3)\.(access-key-id|secret-access-key|session-token)"
    r"|s3\.(endpoint|region|path-style-access)"
    r"|gcs\.(oauth2\.token|oauth2\.token-expires-at|project-id|service\.host)"
    # And these, PyIceberg hands to our own code.
    r"|adls\.(auth\.shared-key\.account\.(name|key)|(sas-token|connection-string)\..+)"
    r"|rest\.client\.(max-retries|(connection|socket)-timeout-ms)"
)
_RENAMED = {
    "rest.access-key-id": "client.access-key-id",
    "rest.secret-access-key": "client.secret-access-key",
    "rest.session-token": "client.session-token",
}
# These tune Java's clients, or are translated below.
_OTHERS = re.compile(
    r"type|catalog-(impl|name)|cache[.-].+|clients|client\.pool\..+|http-client\..+|rest\.client\..+"
    r"|token-(refresh-enabled|expires-in-ms|exchange-enabled)|rest-(metrics-.+|page-size)"
    r"|snapshot-loading-mode|glue\.skip-name-validation|s3\.(multipart|delete|retry)\..+"
    r"|rest\.auth\.basic\.(username|password)|jdbc\.(user|password|schema-version)"
)
_KNOWN_VALUES = {
    "rest.auth.type": ("none", "basic", "oauth2", "sigv4"),
    "io-impl": (
        "org.apache.iceberg.io.resolvingfileio",
        "org.apache.iceberg.aws.s3.s3fileio",
        "org.apache.iceberg.gcp.gcs.gcsfileio",
        "org.apache.iceberg.azure.adlsv2.adlsfileio",
    ),
}
_JDBC_PARAMETERS = {"user", "password", "sslmode", "sslrootcert", "options"}  # libpq's too
_STORAGE = re.compile(r"/|file:|s3[an]?://|gs://|abfss?://")
_S3_OPTIONS = {  # by obstore's names
    "access_key_id": "s3.access-key-id",
    "secret_access_key": "s3.secret-access-key",
    "session_token": "s3.session-token",
    "token": "s3.session-token",
    "endpoint": "s3.endpoint",
    "endpoint_url": "s3.endpoint",
    "region": "client.region",
}
_UNSUPPORTED_FOR_TABLES = (
    "encryption.",
    "write.location-provider.impl",
    "write.wap.enabled",
)
_SUPPORTED_FOR_TABLES = {
    "format-version": "2",
    "write.format.default": "parquet",
    "write.delete.format.default": "parquet",
}


def catalog_type(properties: Mapping[str, str]) -> str | None:
    """None for a class of the user's own."""
    if "catalog-impl" in properties:
        return _CLASSES.get(properties["catalog-impl"])
    return properties["type"].lower()


def of_storage(options: Mapping[str, Any]) -> dict[str, str]:
    """The properties that reach S3 as these options of obstore do."""
    given = {key.lower().removeprefix("aws_"): str(value) for key, value in options.items()}
    properties = {_S3_OPTIONS[key]: given[key] for key in given.keys() & _S3_OPTIONS}
    return properties | ({"s3.path-style-access": "true"} if "s3.endpoint" in properties else {})


def catalog_obstacle(properties: Mapping[str, str]) -> str | None:
    """Why the Arrow writer cannot use a catalog, if its properties show that."""
    kind, uri = catalog_type(properties), properties.get("uri", "")
    if kind == "hadoop":
        others = properties.keys() - {"type", "catalog-impl", "catalog-name", "warehouse"}
        return f"its catalog has the property {min(others)}" if others else None
    if kind not in _CLASSES.values():
        return f"PyIceberg has no catalog {properties.get('catalog-impl', kind)}"
    if kind != "glue" and not uri:
        return "its catalog has no uri"
    if kind == "jdbc":
        if not uri.startswith("jdbc:postgresql://") or "," in _jdbc_url(uri).netloc:
            return "its JDBC catalog is not on one PostgreSQL host"
        if unknown := dict(parse_qsl(_jdbc_url(uri).query)).keys() - _JDBC_PARAMETERS:
            return f"its catalog's uri has the parameter {min(unknown)}"
    for key, value in properties.items():
        known = _ALIKE.fullmatch(key) or _OTHERS.fullmatch(key) or key in _RENAMED
        if not (known or value.lower() in _KNOWN_VALUES.get(key, ())):
            return f"its catalog has the property {key}"
    warehouse = properties.get("warehouse", "")  # to a REST catalog, it may be a mere name
    return storage_obstacle(warehouse) if "://" in warehouse else None


def storage_obstacle(location: str) -> str | None:
    """Why the Arrow writer cannot reach a file, if it cannot."""
    return None if _STORAGE.match(location) else f"its files are on {location.partition(':')[0]}"


def table_obstacle(properties: Mapping[str, str]) -> str | None:
    """Why the Arrow writer cannot write a table that has these properties, if it cannot."""
    for key, value in properties.items():
        turned_on = key.startswith(_UNSUPPORTED_FOR_TABLES) and value.lower() != "false"
        if turned_on or _SUPPORTED_FOR_TABLES.get(key, value.lower()) != value.lower():
            return f"it has {key}={value}"
    return None


def for_pyiceberg(properties: Mapping[str, str]) -> dict[str, Any]:
    """The arguments of PyIceberg's `load_catalog`, for properties without an obstacle."""
    kind, auth = catalog_type(properties), properties.get("rest.auth.type", "").lower()
    arguments: dict[str, Any] = {"type": kind}
    for key, value in properties.items():
        if key in _RENAMED or _ALIKE.fullmatch(key):
            arguments[_RENAMED.get(key, key)] = value
    if kind == "jdbc":
        arguments |= {"type": "sql", "uri": _sqlalchemy_url(properties)}
    if kind == "hive":
        arguments["hive.hive2-compatible"] = "true"  # as the metastore client in Spark is
    if auth == "sigv4":
        arguments["rest.sigv4-enabled"] = "true"
    if auth == "basic":
        login = {k: properties.get(f"rest.auth.basic.{k}", "") for k in ("username", "password")}
        arguments["auth"] = {"type": "basic", "basic": login}
    return arguments


def _jdbc_url(uri: str) -> Any:
    return urlsplit(uri.removeprefix("jdbc:"))


def _sqlalchemy_url(properties: Mapping[str, str]) -> str:
    url = _jdbc_url(properties["uri"])
    login = {key: properties.get(f"jdbc.{key}") for key in ("user", "password")}
    query = {"connect_timeout": "30"} | {key: value for key, value in login.items() if value}
    query |= parse_qsl(url.query)
    return f"postgresql+psycopg://{url.netloc}{url.path}?{urlencode(query)}"
