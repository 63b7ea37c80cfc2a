"""Which DAGs replicate a pipeline, for the page of a DAG that only shares it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from airflow.models.dag import DagModel
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.xcom import XComModel
from sqlalchemy import select
from sqlalchemy.orm import Session

from airflow_provider_pglogical.ui.link import STATUS_KEY, Use, page_path


@dataclass(frozen=True)
class Replicator:
    """A DAG that captures or applies."""

    dag_id: str
    paused: bool
    uses: frozenset[Use]

    @property
    def url(self) -> str:
        return page_path(self.dag_id)


def uses_of(dag: Any) -> dict[str, Use]:
    """What each of the provider's tasks in a serialized DAG does, by task id."""
    return {task.task_id: use for task in dag.tasks if (use := Use.of(task))}


def replicators(session: Session, pipelines: Collection[str], but: str) -> list[Replicator]:
    """The other DAGs that have run, and that replicate any of these. Unpaused ones come first."""
    reported = select(XComModel.dag_id).where(
        XComModel.dag_id == DagModel.dag_id, XComModel.key == STATUS_KEY
    )
    candidates = session.execute(
        select(DagModel.dag_id, DagModel.is_paused)
        .where(DagModel.dag_id != but, ~DagModel.is_stale, reported.exists())
        .order_by(DagModel.is_paused, DagModel.dag_id)
    )
    found = []
    for dag_id, paused in candidates.all():
        dag = SerializedDagModel.get_dag(dag_id, session=session)
        uses = uses_of(dag).values() if dag else ()
        named = (use for use in uses if use.pipeline and use.pipeline in pipelines)
        if own := frozenset(use for use in named if use.replicates):
            found.append(Replicator(dag_id, paused, own))
    return found
