"""Airflow's connections, as the parameters of libpq, obstore and lake catalogs."""

import re
from typing import Any

from airflow.sdk import BaseHook, Connection
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret

from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.pipeline import SECRET_KEYS


class AirflowConnections:
    def find(self, conn_id: str) -> Any:
        try:
            return BaseHook.get_connection(conn_id)
        except AirflowNotFoundException:
            return None

    def get(self, conn_id: str, *types: str) -> Connection:
        found: Connection | None = self.find(conn_id)
        if found is None:
            raise ConfigurationError(
                f"There is no Airflow connection {conn_id!r}. Add it with `airflow connections "
                f"add`, or set AIRFLOW_CONN_{conn_id.upper()}."
            )
        if types and found.conn_type not in types:
            raise ConfigurationError(
                f"Connection {conn_id!r} is of type {found.conn_type}, but {' or '.join(types)} is "
                "needed. Change its type, or name another."
            )
        return found

    def postgres(self, conn_id: str) -> dict[str, Any]:
        from airflow.providers.postgres.hooks.postgres import PostgresHook

        found = self.get(conn_id, "postgres")
        user, password, port = found.login, found.password, found.port
        if found.extra_dejson.get("iam"):
            user, password, port = PostgresHook(connection=found).get_iam_token(found)
            mask_secret(password)
        extra = {
            k: v
            for k, v in found.extra_dejson.items()
            if k not in PostgresHook.ignored_extra_options
        }
        usual = {
            "host": found.host,
            "port": port,
            "dbname": found.schema,
            "user": user,
            "password": password,
        }
        return {key: value for key, value in usual.items() if value} | _masked(extra)

    def storage(self, conn_id: str) -> dict[str, Any]:
        """An `aws` connection by its usual fields; any other by its extra, in obstore's names."""
        found = self.get(conn_id)
        extra = found.extra_dejson
        if found.conn_type != "aws":
            return _masked(extra)
        if "role_arn" in extra or "profile_name" in extra:
            raise ConfigurationError(
                f"Connection {conn_id!r} has a role or a profile, which the log's storage cannot "
                "use. Give it keys, or drop storage_conn_id to use the platform's credentials."
            )
        options = {
            "access_key_id": found.login or extra.get("aws_access_key_id"),
            "secret_access_key": found.password or extra.get("aws_secret_access_key"),
            "session_token": extra.get("aws_session_token"),
            "region": extra.get("region_name"),
            "endpoint": extra.get("endpoint_url"),
        }
        return _masked({key: value for key, value in options.items() if value})

    def properties(self, conn_id: str) -> dict[str, str]:
        """A `postgres` connection is a JDBC catalog's login; any other has them in its extra."""
        found = self.get(conn_id)
        login = {"jdbc.user": found.login, "jdbc.password": found.password}
        given = login if found.conn_type == "postgres" else found.extra_dejson
        return _masked({key: str(value) for key, value in given.items() if value is not None})


def _masked(options: dict[str, Any]) -> dict[str, Any]:
    for key, value in options.items():
        if re.search(SECRET_KEYS, key, re.I):
            mask_secret(str(value))
    return options
