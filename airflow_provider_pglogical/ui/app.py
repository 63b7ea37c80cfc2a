"""The status page's route. It shows what tasks left in XCom, and so needs no DAG file."""

from typing import Any

from airflow.api_fastapi.core_api.security import requires_access_dag
from airflow.models.xcom import XComModel
from airflow.sdk.execution_time.xcom import XCom
from airflow.utils.session import create_session
from fastapi import Depends, FastAPI
from fastapi.responses import HTMLResponse
from sqlalchemy import select

from airflow_provider_pglogical.ui import page
from airflow_provider_pglogical.ui.link import CAPTURE_KEY, STATUS_KEY

app = FastAPI(openapi_url=None)
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'self'"


@app.get("/dags/{dag_id}", dependencies=[Depends(requires_access_dag("GET"))])
def status_page(dag_id: str) -> HTMLResponse:
    html = page.render(_newest(dag_id, STATUS_KEY, 50), _newest(dag_id, CAPTURE_KEY, 300))
    return HTMLResponse(html, headers={"Content-Security-Policy": _POLICY})


def _newest(dag_id: str, key: str, limit: int) -> list[Any]:
    query = select(XComModel).where(XComModel.dag_id == dag_id, XComModel.key == key)
    with create_session() as session:
        rows = session.scalars(query.order_by(XComModel.timestamp.desc()).limit(limit))
        return [XCom.deserialize_value(row) for row in rows]
