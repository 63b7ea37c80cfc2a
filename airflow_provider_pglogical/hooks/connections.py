"""Airflow's connections, as the parameters of libpq, obstore and lake catalogs."""

import re
from typing import Any

from airflow.sdk import BaseHook, Connection
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret

from airflow_provider_pglogical.config.secret_keys import is_secret
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.hooks import clouds

_AWS_FIELDS = re.compile(r"verify|[a-z]+(_[a-z]+)+")  # Iceberg's names have no underscores


class AirflowConnections:
    """Looks up Airflow's connections, and has their secrets masked in the task's log."""

    def find(self, conn_id: str) -> Any:
        try:
            return BaseHook.get_connection(conn_id)
        except AirflowNotFoundException:
            return None

    def get(self, conn_id: str, *types: str) -> Connection:
        connection: Connection | None = self.find(conn_id)
        if connection is None:
            raise ConfigurationError(
                f"There is no Airflow connection {conn_id!r}. Add it with `airflow connections "
                f"add`, or set AIRFLOW_CONN_{conn_id.upper()}."
            )
        if types and connection.conn_type not in types:
            raise ConfigurationError(
                f"Connection {conn_id!r} is of type {connection.conn_type}, but "
                f"{' or '.join(types)} is needed. Change its type, or name another."
            )
        return connection

    def postgres(self, conn_id: str) -> dict[str, Any]:
        from airflow.providers.postgres.hooks.postgres import PostgresHook

        connection = self.get(conn_id, "postgres")
        user, password, port = connection.login, connection.password, connection.port
        if connection.extra_dejson.get("iam"):
            user, password, port = PostgresHook(connection=connection).get_iam_token(connection)
            self.mask(password)
        extra = {
            k: v
            for k, v in connection.extra_dejson.items()
            if k not in PostgresHook.ignored_extra_options
        }
        usual = {
            "host": connection.host,
            "port": port,
            "dbname": connection.schema,
            "user": user,
            "password": password,
        }
        return {key: value for key, value in usual.items() if value} | self._masked(extra)

    def password(self, conn_id: str) -> str | None:
        if password := self.get(conn_id).password:
            self.mask(password)
        return password

    def storage(self, conn_id: str) -> dict[str, Any]:
        return self._masked(clouds.storage_options(self.get(conn_id)))

    def properties(self, conn_id: str) -> dict[str, str]:
        """A `postgres` connection is a JDBC catalog's login, and an `aws` one has keys for S3
        and Glue. Any other has the properties in its extra."""
        connection = self.get(conn_id)
        given = connection.extra_dejson
        if connection.conn_type == "postgres":
            given = {"jdbc.user": connection.login, "jdbc.password": connection.password}
        elif connection.conn_type == "aws":
            given = _aws_properties(connection) | {
                key: value for key, value in given.items() if not _AWS_FIELDS.fullmatch(key)
            }
        return self._masked({key: str(value) for key, value in given.items() if value is not None})

    def spark(self, conn_id: str) -> Connection:
        return self.get(conn_id)

    def mask(self, secret: str) -> None:
        mask_secret(secret)

    def _masked(self, options: dict[str, Any]) -> dict[str, Any]:
        for key, value in options.items():
            if is_secret(key):
                self.mask(str(value))
        return options


def _aws_properties(connection: Connection) -> dict[str, str | None]:
    keys = clouds.aws_keys(connection)
    properties = {"client.region": keys.pop("region")}
    for name, value in keys.items():
        properties |= {
            f"{user}.{name.replace('_', '-')}": value for user in ("s3", "client", "rest")
        }
    for service in ("s3", "glue"):
        properties[f"{service}.endpoint"] = clouds.aws_endpoint(connection, service)
    return properties | ({"s3.path-style-access": "true"} if properties["s3.endpoint"] else {})
