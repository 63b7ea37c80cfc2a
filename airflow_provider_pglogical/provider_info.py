"""What Airflow's provider discovery reads."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-provider-pglogical",
        "name": "PostgreSQL logical replication",
        "description": "Keep lakehouse tables and other databases equal to PostgreSQL",
        "cli": ["airflow_provider_pglogical.cli.definition.commands"],
        "extra-links": ["airflow_provider_pglogical.ui.link.StatusLink"],
    }
