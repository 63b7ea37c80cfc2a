"""The link from a task to its DAG's status page, and the XCom keys that feed that page."""

from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from airflow.sdk import BaseOperatorLink
from airflow.sdk.configuration import conf

STATUS_KEY, WINDOWS_KEY, FAILURE_KEY = "pglogical_status", "pglogical_windows", "pglogical_failure"
ROUTE = "pglogical"
_LINK_KEY = "_link_StatusLink"


def base_path() -> str:
    """Where Airflow's UI lives on its host."""
    return urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")


def page_path(dag_id: str) -> str:
    return f"{base_path()}/dags/{quote(dag_id)}/plugin/{ROUTE}"


class Use(NamedTuple):
    """What a task does with a pipeline. Both are empty for a mapped task, which cannot tell."""

    pipeline: str = ""
    step: str = ""  # or "sensor"

    @classmethod
    def of(cls, task: Any) -> "Use | None":
        """The use of a task in a serialized DAG. None if it is not one of the provider's."""
        links = (link for link in task.operator_extra_links if link.name == StatusLink.name)
        return next((cls(*link.xcom_key.split(".")[1:]) for link in links), None)

    @property
    def replicates(self) -> bool:
        return self.step in ("capture", "apply", "")


class StatusLink(BaseOperatorLink):
    """The button on each of the provider's tasks that leads to its DAG's status page.

    A serialized DAG keeps none of a task's own arguments, but it keeps the keys of its links. So
    the key also tells the page what the task does, even in a DAG that has never run.
    """

    name = "Replication status"

    def __init__(self, use: Use | None = None) -> None:
        self._use = use or ()

    @classmethod
    def attach(cls, task: Any, use: Use) -> None:
        others = (link for link in task.operator_extra_links if not isinstance(link, cls))
        task.operator_extra_links = (cls(use), *others)

    @property
    def xcom_key(self) -> str:
        return ".".join([_LINK_KEY, *self._use])

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return page_path(ti_key.dag_id)
