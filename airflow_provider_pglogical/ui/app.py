"""The status page's route."""

import secrets
from dataclasses import replace
from datetime import UTC, datetime

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from airflow.utils.session import create_session
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse

from airflow_provider_pglogical.ui import facts, page

app = FastAPI(openapi_url=None)
_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'nonce-{}'; connect-src 'self'; "
    "frame-ancestors 'self'"
)
_SHOWN = (DagAccessEntity.XCOM, DagAccessEntity.TASK_INSTANCE)


@app.get("/dags/{dag_id}", dependencies=[Depends(requires_access_dag("GET", e)) for e in _SHOWN])
def status_page(dag_id: str, user: GetUserDep) -> HTMLResponse:
    with create_session() as session:
        known = facts.read(session, dag_id)
    others = {each.dag_id for each in known.replicators}
    readable = get_auth_manager().filter_authorized_dag_ids(dag_ids=others, user=user)
    known = replace(known, replicators=[e for e in known.replicators if e.dag_id in readable])
    nonce = secrets.token_urlsafe()
    return _response(page.render(known, datetime.now(UTC), nonce), nonce, 200)


@app.exception_handler(401)
@app.exception_handler(403)
def refusal(request: Request, error: HTTPException) -> HTMLResponse:
    """Refuse with a page: the tab is a frame, in which Airflow's JSON would show as it is."""
    nonce = secrets.token_urlsafe()
    return _response(page.render_refusal(error.status_code, nonce), nonce, error.status_code)


def _response(html: str, nonce: str, status: int) -> HTMLResponse:
    headers = {"Content-Security-Policy": _POLICY.format(nonce), "Cache-Control": "no-store"}
    return HTMLResponse(html, status, headers)
