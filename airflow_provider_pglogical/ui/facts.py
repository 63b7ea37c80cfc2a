"""What Airflow's metadata database knows of a DAG's replication. No DAG file is run for it."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any
from urllib.parse import quote

from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from sqlalchemy import and_, func, select
from sqlalchemy.orm import Session

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.steps.status import Status, Window
from airflow_provider_pglogical.ui import sharing
from airflow_provider_pglogical.ui.link import FAILURE_KEY, STATUS_KEY, WINDOWS_KEY, base_path

_RECENT_FAILURES = 10


@dataclass(frozen=True)
class Try:
    """A try of one of the provider's tasks."""

    task_id: str
    state: str
    at: datetime  # when it came into that state
    log_url: str
    cause: str | None = None  # of a failure, if the task lived to tell
    superseded: bool = False  # the task has succeeded since, in some run, or is continuous again
    request: str | None = None  # "repair" or "resnapshot", if its run asked for one


@dataclass(frozen=True)
class Facts:
    """A DAG as the status page sees it. One that uses no pipeline has no `task_ids`."""

    task_ids: list[str] = field(default_factory=list)
    paused: bool = False
    timetable: Any = None
    statuses: list[Status] = field(default_factory=list)  # the newest of each pipeline
    windows: dict[str, list[Window]] = field(default_factory=dict)  # by pipeline
    failures: list[Try] = field(default_factory=list)  # newest first
    longest_active: Try | None = None  # running, or waiting for a worker
    captures: bool = True  # or else it only applies
    continuous: bool = False
    file: str = "FILE"  # the DAG's, for the commands that the page advises
    shared: list[str] = field(default_factory=list)  # its pipelines, if it replicates none itself
    replicators: list[sharing.Replicator] = field(default_factory=list)  # of those


def read(session: Session, dag_id: str) -> Facts:
    dag = SerializedDagModel.get_dag(dag_id, session=session)
    model, uses = session.get(DagModel, dag_id), sharing.uses_of(dag) if dag else {}
    if not (dag and model and uses):
        return Facts()
    task_ids = [task_id for task_id, use in uses.items() if use.step != "sensor"]
    ours = and_(TaskInstance.dag_id == dag_id, TaskInstance.task_id.in_(task_ids))
    continuous = any(use.step == "continuous" for use in uses.values())
    facts = Facts(
        list(uses),
        model.is_paused,
        dag.timetable,
        failures=_failures(session, ours, continuous),
        continuous=continuous,
        file=model.fileloc or "FILE",
    )
    work = {use for use in uses.values() if use.replicates}
    pipelines = {use.pipeline for use in work or uses.values()}
    if facts.paused or not work:
        others = sharing.replicators(session, pipelines, but=dag_id)
        if work <= {use for other in others if not other.paused for use in other.uses}:
            return replace(facts, shared=sorted(pipelines), replicators=others)
    task_ids = [task_id for task_id in task_ids if uses[task_id].pipeline in pipelines]
    statuses = _newest_by_pipeline(session, dag_id, task_ids, STATUS_KEY)
    windows = _newest_by_pipeline(session, dag_id, task_ids, WINDOWS_KEY)
    return replace(
        facts,
        statuses=[serialization.restore(Status, statuses[name]) for name in sorted(statuses)],
        windows={n: serialization.restore(list[Window], v["windows"]) for n, v in windows.items()},
        longest_active=_longest_active(session, ours, continuous),
        captures=any(use.step != "apply" for use in work),
    )


def _newest_by_pipeline(
    session: Session, dag_id: str, task_ids: list[str], key: str
) -> dict[str, Any]:
    """Each pipeline's newest XCom of a key, read raw so that no backend runs in the API server."""
    wanted = and_(XComModel.dag_id == dag_id, XComModel.key == key, XComModel.task_id.in_(task_ids))
    newest = select(func.max(XComModel.timestamp)).where(wanted).group_by(XComModel.task_id)
    values = session.scalars(select(XComModel.value).where(wanted, XComModel.timestamp.in_(newest)))
    # Release 1 pushed through the backend, which may have left only a reference.
    documents = sorted((v for v in values if isinstance(v, dict)), key=lambda value: value["at"])
    return {document["pipeline"]: document for document in documents}


def _failures(session: Session, ours: Any, continuous: bool) -> list[Try]:
    ended = TaskInstance.end_date
    failed = session.scalars(
        select(TaskInstance)
        .where(ours, TaskInstance.state.in_(["failed", "up_for_retry"]), ended.is_not(None))
        .order_by(ended.desc())
        .limit(_RECENT_FAILURES)
    ).all()
    if not failed:
        return []
    successes = session.execute(
        select(TaskInstance.task_id, func.max(ended))
        .where(ours, TaskInstance.state == "success", ended > failed[-1].end_date)
        .group_by(TaskInstance.task_id)
    )
    succeeded_at: dict[str, Any] = {row[0]: row[1] for row in successes}
    # A continuous task succeeds only as its run ends, which may be hours away.
    running = select(TaskInstance.task_id).where(ours, TaskInstance.state == "running")
    at_work = set(session.scalars(running)) if continuous else set()
    return [
        Try(
            each.task_id,
            str(each.state),
            each.end_date,
            _log_url(each),
            _cause(session, each),
            superseded=each.task_id in at_work
            or succeeded_at.get(each.task_id, each.end_date) > each.end_date,
            request=_request(each.dag_run),
        )
        for each in failed
        if each.end_date
    ]


def _request(run: DagRun) -> str | None:
    """What a run was to do beyond what every run does."""
    if run.run_type == "backfill":
        return "repair"
    return next((name for name in ("repair", "resnapshot") if (run.conf or {}).get(name)), None)


def _cause(session: Session, instance: TaskInstance) -> str | None:
    own = {name: getattr(instance, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
    cause = session.scalar(select(XComModel.value).filter_by(key=FAILURE_KEY, **own))
    return cause["message"] if isinstance(cause, dict) else None


def _longest_active(session: Session, ours: Any, continuous: bool) -> Try | None:
    since_when = {"running": "start_date", "queued": "queued_dttm", "scheduled": "scheduled_dttm"}
    active = select(TaskInstance).where(ours, TaskInstance.state.in_(list(since_when)))
    tries = (
        Try(each.task_id, str(each.state), since, _log_url(each))
        for each in session.scalars(active)
        if (since := getattr(each, since_when[str(each.state)]))
    )
    # In a continuous run, it is the task that waits that is amiss.
    return min(tries, key=lambda e: (continuous and e.state == "running", e.at), default=None)


def _log_url(instance: TaskInstance) -> str:
    dag, run, task = (
        quote(name, safe="") for name in (instance.dag_id, instance.run_id, instance.task_id)
    )
    mapped = f"/mapped/{instance.map_index}" if instance.map_index >= 0 else ""
    return f"{base_path()}/dags/{dag}/runs/{run}/tasks/{task}{mapped}"
