"""How the connections that a pipeline names are looked up."""

from typing import Any, Protocol


class Connections(Protocol):
    """Looks up connections by id. Steps know Airflow's connections only through this."""

    def postgres(self, conn_id: str) -> dict[str, Any]:
        """libpq's parameters."""

    def password(self, conn_id: str) -> str | None:
        """That of a connection of any type."""

    def storage(self, conn_id: str) -> dict[str, Any]:
        """obstore's options."""

    def properties(self, conn_id: str) -> dict[str, str]:
        """A lake catalog's secret properties."""

    def spark(self, conn_id: str) -> Any:
        """Airflow's connection itself, which the hooks of its Spark provider take."""
