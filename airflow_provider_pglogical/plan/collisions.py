"""Why two source tables get one name in a sink, and what to do about it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import Selection
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.layout import Place
from airflow_provider_pglogical.plan.options import target_of


def problem(sink: Sink, selection: Selection, rivals: Sequence[Definition], target: str) -> str:
    """A name is renamed, then put in the sink's namespace, and then spelt as the sink needs it."""

    def names(owner: Sink) -> dict[str, TableName]:
        return {e.name: target_of(owner, selection, TableName.parse(e.name))[0] for e in rivals}

    if Place.parse(target).member:
        return (
            f"{_listed(each.name for each in rivals)} would all be {target} in sink {sink.name}, "
            "but a merged table takes one table of each schema. Change a merge_into."
        )
    renamed, placed = names(replace(sink, namespace=None)), names(sink)
    distinct = [len(rivals), len(set(renamed.values())), len(set(placed.values())), 1]
    last = TableName.parse(rivals[-1].name)
    other = last._replace(table=f"{last.schema}_{last.table}")
    example = f"Table({str(last)!r}, rename_to={str(other)!r})"
    moved = (name for name, to in renamed.items() if name != str(to))
    causes = [
        f"rename_to gives that name to {_listed(moved)}, and "
        "only merge_into merges tables. Change that rename_to"
        f"{_where(sink)}, or leave one of the tables out.",
        f"Its namespace={sink.namespace!r} puts their schemas into one. Leave out namespace=, or "
        f"change the name after the dot, as with {example}{_where(sink)}.",
        "Their names differ only in letter case, or in characters that the sink must escape. "
        f"Give one a plain name, as with {example}{_where(sink)}.",
    ]
    found = (cause for n, cause in enumerate(causes) if distinct[n + 1] < distinct[n])
    return f"{_listed(renamed)} would all land on {target} in sink {sink.name}. {' '.join(found)}"


def _where(sink: Sink) -> str:
    """A sink's own rename_to replaces the pipeline's."""
    own = any(table.rename_to for table in sink.picked.tables)
    return f" (the tables of sink {sink.name} come before the pipeline's)" if own else ""


def _listed(names: Iterable[str]) -> str:
    return " and ".join(names)
