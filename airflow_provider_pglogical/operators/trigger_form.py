"""The fields that the operators add to their DAG's trigger form."""

import difflib
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, Context, Param

from airflow_provider_pglogical.config.edges import parse_edge
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.errors import ConfigurationError, PglogicalError
from airflow_provider_pglogical.wording import some

if TYPE_CHECKING:
    from airflow_provider_pglogical.bound_pipeline import BoundPipeline

_SECTION = "Replication"
_TEXT, _LIST = ["null", "string"], ["null", "array"]
# In the form's order, from the cheap to the costly. Airflow pads inline code so much that it
# covers the next line, so the texts have none.
_FIELDS: dict[str, tuple[Any, Any, str]] = {
    "repair": (
        False,
        "boolean",
        "Write again, from the log, each row that changed in the range below. Without "
        "*range_start*, whole tables. The source is not read.",
    ),
    "range_start": (
        None,
        _TEXT,
        "Where the repair starts: a time such as *2026-01-31 12:00*, which is **UTC** unless it "
        "has an offset, as in *2026-01-31 13:00+01:00*; or an LSN such as *0/16B3748*.",
    ),
    "range_end": (
        None,
        _TEXT,
        "Where it ends, such as *2026-01-31 18:00*. If empty, a repair goes up to now.",
    ),
    "tables": (
        None,
        _LIST,
        "Apply or repair only these tables, one on each line, such as *public.orders*.",
    ),
    "resnapshot": (
        None,
        _LIST,
        "**Costly:** copy these tables from the source again, one on each line. An asterisk "
        "stands for all. It is the way on after a lost slot, and then copies those that differ.",
    ),
}


def offer(operator: BaseOperator, *names: str) -> None:
    """Add these fields to the operator's DAG, unless it has parameters of those names."""
    if not operator.has_dag():
        return
    params = operator.dag.params
    for name, (default, kind, text) in _FIELDS.items():
        if _is_ours(params, name):
            del params[name]  # and add it again, since the form goes by the order of adding
        elif name in params or name not in names:
            continue
        params[name] = Param(default, type=kind, section=_SECTION, description_md=text)


def given(context: Context, name: str) -> Any:
    """A field's value in this run. One that the DAG declares itself is for its other tasks."""
    declared = context["dag"].params
    if name in declared and not _is_ours(declared, name):
        return None
    return context.get("params", {}).get(name)


def is_filled_in(context: Context) -> bool:
    """Whether this run was asked for anything in the form."""
    values = (given(context, name) for name in _FIELDS)
    return any(names(each) if isinstance(each, list) else each for each in values)


def names(value: Any) -> tuple[str, ...]:
    """A list from a form, a template or a DAG: blank lines are no names, and a string is one."""
    texts = (str(item).strip() for item in ([value] if isinstance(value, str) else value or ()))
    return tuple(filter(None, texts))


def check(context: Context, bound: "BoundPipeline") -> None:
    """Raise for a mistake in any field. Every task does this, so that a run's first one fails."""
    from airflow_provider_pglogical.plan import ranges
    from airflow_provider_pglogical.steps import snapshot

    form = {name: given(context, name) for name in _FIELDS if _is_ours(context["dag"].params, name)}
    start, end = (parse_edge(form.get(name), name) for name in ("range_start", "range_end"))
    if form.get("repair") or context["dag_run"].run_type == "backfill":
        ranges.require_repairable(start, end, context["dag_run"].start_date)
    _check_tables(bound, "tables", names(form.get("tables")))
    if snapshot.ALL not in (again := names(form.get("resnapshot"))):
        _check_tables(bound, "resnapshot", again)


def _is_ours(params: Any, name: str) -> bool:
    return name in params and params.get_param(name).schema.get("section") == _SECTION


def _check_tables(bound: "BoundPipeline", field: str, texts: tuple[str, ...]) -> None:
    form = 'Write one table on each line, as in SQL: orders, public.orders or billing."Line Items".'
    try:
        wanted = {str(TableName.parse(text)) for text in texts}
    except ConfigurationError:
        raise ConfigurationError(
            f"{field} is {list(texts)}, which are not all tables. {form}"
        ) from None
    known = _known_tables(bound, wanted) if wanted else set()
    if unknown := sorted(wanted - known):
        alike = difflib.get_close_matches(unknown[0], known, n=3, cutoff=0)
        raise ConfigurationError(
            f"{field} names {some(unknown)}, which pipeline {bound.pipeline.name} does not have. "
            f"The closest that it has: {', '.join(alike) or 'none'}. {form}"
        )


def _known_tables(bound: "BoundPipeline", wanted: Collection[str]) -> set[str]:
    """The log's tables, and if those lack any that are wanted, the source's newer ones too."""
    from airflow_provider_pglogical.source.matching import find_tables

    head = bound.log.find_head()
    known = set(head.tables if head else ())
    known.update(bound.pipeline.members(known))
    if not known.issuperset(wanted):
        try:
            with bound.source.connect() as connection:
                known |= find_tables(connection, bound.pipeline.selection)[0].keys()
        except PglogicalError:  # a worker that only applies may have no way to the source
            if head is None:
                raise
    return known
