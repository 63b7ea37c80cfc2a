"""Steps in a process of their own, which can be killed or measured."""

import itertools
import os
import resource
import signal
from types import SimpleNamespace

from psycopg.conninfo import conninfo_to_dict

from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.source import slot
from airflow_provider_pglogical.steps import capture
from airflow_provider_pglogical.steps import slot as setting_up
from airflow_provider_pglogical.steps import sync as steps
from airflow_provider_pglogical.steps.runtime import Runtime

DURABLE = [
    (Store, "_write"),
    (Store, "delete"),
    (setting_up, "_publish"),
    (slot, "create"),
    (slot, "advance"),
]


def _runtime(pipeline, uris):
    connections = SimpleNamespace(postgres=lambda conn_id: conninfo_to_dict(uris[conn_id]))
    return Runtime(pipeline, connections, SimpleNamespace(remote=False))


def sync(pipeline, uris, point):
    """Die at the given one of the moments before and after each durable step."""
    points = itertools.count()

    def maybe_die():
        if next(points) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    def mortal(step):
        def run(*arguments, **options):
            maybe_die()
            result = step(*arguments, **options)
            maybe_die()
            return result

        return run

    for owner, name in DURABLE:
        setattr(owner, name, mortal(getattr(owner, name)))
    steps.sync(_runtime(pipeline, uris))


def peak_of_capture(pipeline, uris):
    capture.capture(_runtime(pipeline, uris))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
