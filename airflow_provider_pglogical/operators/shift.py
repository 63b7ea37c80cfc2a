"""How long a continuous task works, if no later run takes over from it."""

import contextlib
import logging
import threading
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.sdk import DAG, Context

from airflow_provider_pglogical.hooks.timetables import next_tick
from airflow_provider_pglogical.threads import meanwhile

logger = logging.getLogger(__name__)

_TIME_TO_TAKE_OVER = timedelta(minutes=10)
# Of a run that the schedule gives no end. One that holds up the next run is shorter.
_LENGTH, _LENGTH_IF_ALONE = timedelta(days=1), timedelta(hours=1)
_TIME_TO_STOP = timedelta(minutes=2)
_LOOK_SECONDS = 5.0


def end_of_run(dag: DAG, tasks: Iterable[Any], run_after: datetime) -> datetime:
    """When a run's continuous tasks end by themselves."""
    tick = next_tick(dag.timetable, run_after)
    is_alone = dag.max_active_runs == 1 or any(
        task.depends_on_past or task.max_active_tis_per_dag == 1 for task in tasks
    )
    if is_alone:  # the next run cannot start until this one has made room
        return tick or run_after + _LENGTH_IF_ALONE
    return tick + _TIME_TO_TAKE_OVER if tick else run_after + _LENGTH


class Shift:
    """One stretch of a continuous task's work. `stop` is set when that is to end.

    A shift that is interrupted ends before its run does, so its task is to be started again.
    """

    def __init__(self, context: Context, until: datetime) -> None:
        self.stop, self.is_interrupted = threading.Event(), False
        self.began = datetime.now(UTC)
        self._instance, self._until = context["ti"], until
        timeout: timedelta | None = context["task"].execution_timeout
        self._longest = timeout and timeout - min(timeout / 3, _TIME_TO_STOP)

    def interrupt(self, reason: str) -> None:
        if not self.stop.is_set():
            self.is_interrupted = True
            self.stop.set()
            logger.info("Stopping, since %s. The task goes on when Airflow lets it.", reason)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        logger.info("Working until the next run takes over, or else until %s", self._until)
        with meanwhile(self._look, every=_LOOK_SECONDS, join=1):
            yield

    def _look(self) -> bool:
        now = datetime.now(UTC)
        if now >= self._until:
            logger.info("Stopping, since the run's time is up")
            self.stop.set()
        elif self._longest and now - self.began >= self._longest:
            self.interrupt("its execution_timeout is near")
        else:
            self._ask_airflow()
        return self.stop.is_set()

    def _ask_airflow(self) -> None:
        """Airflow only starts no more tasks of a paused DAG, and tells the running ones nothing."""
        try:
            if self._instance.get_dag(self._instance.dag_id).is_paused:
                self.interrupt("the DAG is paused")
        except (ConnectionError, EOFError):  # of the socket to the only process that could stop us
            self.interrupt("the task's supervisor has ended")
        except Exception as error:  # if the API stays away, the supervisor ends the task
            logger.warning("Airflow did not say whether the DAG is paused: %s", error)
