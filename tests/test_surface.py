"""What programs may rely on, as the user docs show it, and the paths that Airflow has stored."""

import inspect
from pathlib import Path

from airflow.sdk import DAG, BaseOperator

import airflow_provider_pglogical as public
from airflow_provider_pglogical.cli.definition import commands
from airflow_provider_pglogical.operators import trigger_form
from airflow_provider_pglogical.provider_info import get_provider_info
from airflow_provider_pglogical.spark import job
from airflow_provider_pglogical.triggers.polling import ConditionTrigger

SURFACE = Path(__file__).with_name("surface.txt")
STORED_PATHS = SURFACE.parent / "formats/airflow.txt"
PIPELINE = public.Pipeline(
    name="p", conn_id="c", tables=["t"], log_uri="/log", sinks=[public.PostgresSink(conn_id="t")]
)


def signature(name, function):
    """A line for the name, and one for each parameter: its place if it has one, and its default."""
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, each in enumerate(parameters):
        kind = {each.KEYWORD_ONLY: "", each.VAR_KEYWORD: "**"}.get(each.kind, f"{place}:")
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"{name} {kind}{each.name}{default}"


def surface():
    for name in public.__all__:
        item = getattr(public, name)
        if not inspect.isclass(item):
            yield from signature(name, item)
            continue
        ours = [base for base in item.__mro__ if base.__module__.startswith(public.__name__)]
        yield f"{name} is {next(base for base in item.__mro__ if base not in ours).__name__}"
        for base in (
            ours[:1] if issubclass(item, public.Pipeline) or hasattr(item, "kind") else ours
        ):
            if "__init__" in vars(base):
                yield from signature(name, base.__init__)
        yield from (f"{name} renders {field}" for field in getattr(item, "template_fields", ()))
    for command in commands()[0].subcommands:
        for argument in command.args:
            action = argument.kwargs.get("action", "store")
            yield f"airflow pglogical {command.name} {' '.join(argument.flags)} ({action})"
    yield from (f"trigger form {name}" for name in trigger_form._FIELDS)
    for continuous in (False, True):
        with DAG("surface") as dag:
            public.ReplicationTaskGroup(pipeline=PIPELINE, continuous=continuous)
        yield from (f"task {name}" for name in dag.task_ids)
    yield f"asset {public.table_asset(PIPELINE, 't').uri}"
    yield from signature("script jobs/main.py", job.main)


def stored_by_airflow():
    """Serialized DAGs and deferred tasks hold these paths."""
    for item in (getattr(public, name) for name in public.__all__):
        if inspect.isclass(item) and issubclass(item, BaseOperator):
            for each in (item, *map(type, item.operator_extra_links)):
                yield f"class {each.__module__}.{each.__name__}"
    for trigger in (public.BacklogTrigger(pipeline=PIPELINE), ConditionTrigger({}, 1)):
        path, arguments = trigger.serialize()
        yield f"trigger {path} {' '.join(arguments)}"
    yield from (
        f"provider {path}" for key in ("cli", "extra-links") for path in get_provider_info()[key]
    )


def test_the_public_surface_is_as_pinned():
    assert sorted(set(surface())) == SURFACE.read_text().splitlines()


def test_the_paths_that_airflow_stores_are_as_pinned():
    assert sorted(set(stored_by_airflow())) == STORED_PATHS.read_text().splitlines()
