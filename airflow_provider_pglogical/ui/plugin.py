"""Adds the status page to each DAG's tabs."""

from typing import Any

from airflow.plugins_manager import AirflowPlugin

from airflow_provider_pglogical.ui.link import ROUTE, base_path


async def _app(scope: Any, receive: Any, send: Any) -> None:
    """The page's app, imported on first use, since every Airflow process loads plugins."""
    from airflow_provider_pglogical.ui.app import app

    await app(scope, receive, send)


class PglogicalPlugin(AirflowPlugin):
    """The Airflow plugin that serves the status page, and adds its tab."""

    name = "pglogical"
    fastapi_apps = [{"app": _app, "url_prefix": f"/{ROUTE}", "name": "Replication status"}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        {
            "name": "Replication",
            "href": f"{base_path()}/{ROUTE}/dags/{{DAG_ID}}",
            "url_route": ROUTE,
            "destination": "dag",
        }
    ]
