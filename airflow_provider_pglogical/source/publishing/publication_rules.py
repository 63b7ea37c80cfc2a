"""PostgreSQL's rules for what some publications send of one leaf."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from airflow_provider_pglogical.protocol.identifiers import spell
from airflow_provider_pglogical.source.advice import Problem, some
from airflow_provider_pglogical.source.catalog import Class
from airflow_provider_pglogical.source.publishing.publisher import Coverage


class Sending(NamedTuple):
    """One publication's part in that."""

    publication: Any  # its row
    coverage: Coverage
    where: str | None  # from which the pipeline made its row filter

    @property
    def complete(self) -> bool:
        row = self.publication
        return bool(row.pubinsert and row.pubupdate and row.pubdelete and row.pubtruncate)


def find(
    publication: Any,
    options_version: str,
    ancestry: Sequence[Class],
    members: dict[tuple[int, int], Any],
    schemas: dict[tuple[int, int], str],
) -> Sending | None:
    """Whether a publication has the leaf, and which of its ancestors it is sent as."""
    listed = [members.get((publication.oid, each.oid)) for each in ancestry]
    by_schema = [schemas.get((publication.oid, each.namespace)) for each in ancestry]
    levels = [
        i for i in range(len(ancestry)) if publication.puballtables or listed[i] or by_schema[i]
    ]
    if not levels:
        return None
    level = levels[-1] if publication.pubviaroot else 0
    entry = None if publication.puballtables or by_schema[level] else listed[level]
    problem, name = None, spell(publication.pubname)
    if level not in (0, len(ancestry) - 1):
        problem = Problem(
            f"Publication {name} sends it as {ancestry[level].name}. Publish its root."
        )
    rows = [row.version for row in listed if row]
    schema_rows = sorted(set(filter(None, by_schema)))
    # A table may have left its schema and come back. A new partition has had no such chance.
    moved = [ancestry[levels[-1]]] if by_schema[levels[-1]] else []
    where = entry.declared if entry else None
    coverage = Coverage(
        version="+".join(
            [publication.version, *rows, *(each.name_version for each in moved), *schema_rows]
        ),
        membership="+".join(
            [options_version, *rows, *(each.schema_version for each in moved), *schema_rows]
        ),
        columns=columns(entry) if entry else None,
        row_filter=entry.row_filter if entry else None,
        via_root=level > 0,
        listed=bool(listed[0]),
        generated=bool(
            publication.generated or (entry and entry.columns and publication.generated is not None)
        ),
        problem=problem,
        filter_columns=frozenset(entry.filter_columns if entry and where else ()),
    )
    return Sending(publication, coverage, where)


def combined(sendings: Sequence[Sending], *, append_only: bool) -> Coverage:
    """What all of them send together."""
    heeded = [each for each in sendings if each.coverage.via_root] or sendings
    if len({each.coverage.columns for each in heeded}) > 1:
        return Coverage(
            problem=Problem("Its publications have different column lists. Make them one.")
        )
    # Each kind of change is filtered only by the publications that send it.
    filters = [each.coverage.row_filter for each in heeded if each.publication.pubinsert]
    lacks = _inserts_problems(heeded) if append_only else _changes_problems(heeded)
    problems = [*map(Problem, lacks), *(each.coverage.problem for each in heeded)]
    return heeded[0].coverage._replace(
        version=" ".join(each.coverage.version for each in sendings),
        membership=" ".join(each.coverage.membership for each in sendings),
        row_filter=" ".join(map(str, filters)) if filters and all(filters) else None,
        problem=next(filter(None, problems), None),
        sends_edits=any(e.publication.pubupdate or e.publication.pubdelete for e in sendings),
        sends_truncations=any(each.publication.pubtruncate for each in heeded),
    )


def columns(member: Any) -> frozenset[str] | None:
    return frozenset(member.columns) if member.columns else None


def _changes_problems(sendings: Sequence[Sending]) -> Iterator[str]:
    if any(each.complete and not each.coverage.row_filter for each in sendings):
        return  # the others add nothing, as when an insert-only one has the whole schema
    for publication in (each.publication for each in sendings if not each.complete):
        name = spell(publication.pubname)
        way_out = (
            f"have its owner run: ALTER PUBLICATION {publication.sql} "
            "SET (publish = 'insert, update, delete, truncate');"
        )
        if publication.without_identity:
            way_out = (
                "put the table in a publication that sends them all. If this one did, the "
                "application's UPDATE and DELETE would fail on "
                f"{some(publication.without_identity)}, for lack of a replica identity."
            )
        yield (
            f"Publication {name} leaves out some kinds of change. To copy only inserts, use "
            f"Table(append_only=True). Or else {way_out}"
        )


def _inserts_problems(sendings: Sequence[Sending]) -> Iterator[str]:
    if not any(each.publication.pubinsert for each in sendings):
        name = spell(sendings[0].publication.pubname)
        yield f"Publication {name} leaves out inserts. Put the table in one that sends them."
    updating = [each for each in sendings if each.publication.pubupdate]
    if updating and all(each.coverage.row_filter for each in updating):
        yield (
            f"It is append-only, but publication {spell(updating[0].publication.pubname)} sends an "
            "update that enters its row filter as if it were an insert. Have the table moved to a "
            "publication with publish = 'insert, truncate', or turn append_only off."
        )
