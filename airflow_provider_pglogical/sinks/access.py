"""How the steps and the jobs reach a declared sink.

Airflow's tasks import this module and each kind's `access`, so those import Spark, Arrow and a
lake's library only in the methods that need them.
"""

import abc
import importlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.plan.job_specs import Secrets

if TYPE_CHECKING:
    from airflow_provider_pglogical.kernel.tasks import Tasks
    from airflow_provider_pglogical.sinks.interface import SinkWriter

S = TypeVar("S", bound=Sink)
_BY_KIND: dict[str, type["SinkAccess[Any]"]] = {}


@dataclass(frozen=True)
class SinkAccess(abc.ABC, Generic[S]):
    """A declared sink, with the secrets to reach it.

    Each kind has a subclass in `sinks/<kind>/access.py`, which names the `kind` of its declaration:
    `class DeltaAccess(SinkAccess[DeltaSink], kind="delta")`.
    """

    sink: S
    log_uri: str
    secrets: Secrets

    def __init_subclass__(cls, *, kind: str) -> None:
        super().__init_subclass__()
        _BY_KIND[kind] = cls

    def problems(self, tables: Collection[str]) -> Iterable[str]:
        """What keeps it from writing these tables, each with its fix. This must change nothing."""
        return ()

    def check_catalog(self) -> None:
        """Raise if its catalog, where it has one, cannot be opened. This must change nothing."""

    def read_watermarks(self, targets: Collection[str]) -> dict[str, Watermark | None]:
        """What its writer's `watermark` would give for these tables, read without Spark.

        Those that it cannot tell of are left out, and a job then looks. Each run calls this.
        """
        return {}

    @abc.abstractmethod
    def open_writer(self, tasks: "Tasks", log: Log) -> "SinkWriter":
        """Called in a Spark driver, once per job."""


def access_to(sink: Sink, log_uri: str, secrets: Secrets) -> SinkAccess[Any]:
    """The access for this sink's kind. No other kind's code or libraries are imported."""
    if sink.kind not in _BY_KIND:
        importlib.import_module(f"{__package__}.{sink.kind}.access")
    return _BY_KIND[sink.kind](sink, log_uri, secrets)
