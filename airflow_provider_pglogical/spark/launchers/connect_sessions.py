"""Sessions on a Spark Connect server, which a sink's jobs use one after another.

A new session starts Python anew on each executor, which takes seconds. And in Spark 4.1 that
process outlives its session (SPARK-54055), so a session for each job would fill the server.
"""

import uuid
from dataclasses import dataclass
from typing import Any

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.log.log import Log

_IN_USE = "pglogical_in_use"  # a temporary view, since only one client can create it
# Each client numbers its plans from zero, so the cache would answer with an earlier job's.
_PLAN_CACHE = "spark.connect.session.planCache.enabled"
_NOT_FREE = ("TEMP_TABLE_OR_VIEW_ALREADY_EXISTS", "INVALID_HANDLE.SESSION_CLOSED")
# Collecting a session closes a thread pool that all share, from whichever thread the collector
# runs in. That can deadlock a later job of this process (SPARK-55362).
_never_collected: list[Any] = []


@dataclass(frozen=True)
class _Token:
    """What a session's id is made from. It is random, so only readers of the log know the id."""

    value: str
    keeps_keys: bool = False  # a job has opened a catalog, which reads its keys only once


class SharedSession:
    """A session that one job has to itself: the last job's if that is free, or else a new one.

    `fixed` is all that a session cannot change, so jobs that differ in it never share one. Nor do
    those with other `keys`, where a session keeps them. A job that is killed leaves its session in
    use, until the server expires it.
    """

    def __init__(
        self, url: str, log: Log, sink_name: str | None, fixed: object, keys: object
    ) -> None:
        self._url, self._log, self._fixed, self._keys = url, log, fixed, keys
        self._path = f"connect/{serialization.digest(sink_name)}.json"
        self._token = _Token(uuid.uuid4().hex)
        self._session: Any = None

    def take(self) -> Any:
        from pyspark.errors import PySparkException

        if last := self._log.read_replaceable(_Token, self._path):
            try:
                return self._claim(last)
            except PySparkException as error:
                if not any(sign in str(error) for sign in _NOT_FREE):
                    raise
        return self._claim(self._token)

    def pass_on(self, *, keeps_keys: bool) -> None:
        """Leave the session to the next job."""
        if session := self._session:
            session.catalog.dropTempView(_IN_USE)
            self._session = None
            _disconnect(session)
            self._log.put(
                self._path, _Token(self._token.value, self._token.keeps_keys or keeps_keys)
            )

    def end(self) -> None:
        """Release the session, which ends its queries, unless it has been passed on."""
        session, self._session = self._session, None
        if session:
            session.stop()

    def _claim(self, token: _Token) -> Any:
        from pyspark.sql import SparkSession

        fixed = serialization.digest([self._fixed, self._keys if token.keeps_keys else None])
        name = uuid.uuid5(uuid.UUID(token.value), fixed)
        url = f"{self._url.rstrip('/;')}{';' if '/;' in self._url else '/;'}session_id={name}"
        session = SparkSession.builder.remote(url).create()
        _never_collected.append(session)
        try:
            limit_retries(session.client)
            session.conf.set(_PLAN_CACHE, "false")
            session.range(0).createTempView(_IN_USE)
        except BaseException:
            _disconnect(session)  # it may be another job's
            raise
        self._token, self._session = token, session
        return session


def _disconnect(session: Any) -> None:
    session.release_session_on_close = False
    session.stop()


def limit_retries(client: Any) -> None:
    """Have a client give up soon, not after a quarter of an hour. Airflow's retries do the rest.

    PySpark has no public way to say so. `tests/test_private_apis.py` pins this one.
    """
    from pyspark.sql.connect.client.retries import DefaultPolicy

    client.set_retry_policies([DefaultPolicy(max_retries=5)])
