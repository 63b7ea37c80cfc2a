"""Which columns of each table one list of entries hashes or excludes, through renames and typos."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import EXCLUDE, HASH, Selection
from airflow_provider_pglogical.log.protections import Protected, ProtectedColumn, ProtectedRelation
from airflow_provider_pglogical.source.protection import memory, near_misses, provenance
from airflow_provider_pglogical.source.protection.near_misses import NearMiss
from airflow_provider_pglogical.source.protection.provenance import Selected

_ADJECTIVES = {EXCLUDE: "excluded", HASH: "hashed"}


@dataclass
class Protection:
    """What may be stored of one table."""

    options: dict[str, str]  # hash_columns or exclude_columns, by each column's present name
    excluded: dict[str, int]  # as in `Definition`
    obstacles: list[str]  # why it waits
    warnings: list[str]
    is_followed: bool  # while it waits, the log goes on keeping what is known to be safe
    sink_misfits: dict[str, str] = field(default_factory=dict)

    @property
    def problem(self) -> str | None:
        return " ".join(self.obstacles) if self.obstacles and not self.is_followed else None

    @property
    def misfit(self) -> str | None:
        why = [*self.obstacles, "Until then the log keeps its changes, and its sinks wait."]
        return " ".join(why) if self.obstacles and self.is_followed else None


def protect(
    tables: Sequence[Selected],
    selection: Selection,
    record: Protected,
    title: str,
    left_out: Iterable[TableName],
) -> tuple[dict[int, Protection], Protected]:
    """Each table's protection by its OID, and the new record.

    `title` names the entries for people. One that matches a table in `left_out` is not misspelt.
    """
    matched = {*record.matched, *(e.name for name in left_out for e in selection.protecting(name))}
    misses = near_misses.of_entries(tables, selection, matched, title)
    members = {str(oid) for table in tables for oid in table.members}
    relations = {n: e if n in members else memory.away(e) for n, e in record.relations.items()}
    found = {}

    def settle(table: Selected) -> None:
        known = {n: each for n in table.members if (each := relations.pop(str(n), None))}
        columns = _Columns(table, selection, known, misses[table.oid])
        found[table.oid] = columns.protection(title)
        relations.update(columns.relations())

    # The records of tables that others may come from are made first.
    for table in (each for each in tables if each.is_origin):
        settle(table)
    for table, origin in provenance.origins(tables, relations):
        if inherited := tuple(provenance.inherited_columns(table, origin)):
            relations.setdefault(str(table.oid), ProtectedRelation(str(table.name), inherited))
    for table in (each for each in tables if not each.is_origin):
        settle(table)
    return found, Protected(relations, tuple(sorted(matched)))


def _names(column: ProtectedColumn) -> set[str]:
    return {column.name, *column.former_names}


class _Columns:
    """One table's declared columns, beside those that the record has of its members.

    A recorded column that no entry covers any more stays protected if its table has moved, if it
    was renamed, or while a near miss may mean it. Otherwise the user has given it up.
    """

    def __init__(
        self,
        table: Selected,
        selection: Selection,
        known: Mapping[int, ProtectedRelation],
        misses: Sequence[NearMiss],
    ) -> None:
        self._table, self._selection = table, selection
        self._declared = declared = selection.protections(table.name, table.ancestors)
        recorded = [column for each in known.values() for column in each.columns]
        uncovered = {
            column.present_name: column
            for member in known.values()
            if not memory.is_released(member, table.name, selection)
            for column in member.columns
            if column.present_name in table.attnums and not self._covers(column)
        }.values()
        self._moved = [c for c in uncovered if c.was_away or c.table not in table.lineage]
        stayed = [column for column in uncovered if column not in self._moved]
        self._renamed = [column for column in stayed if self._outdated_names(column)]
        given_up = [column for column in stayed if column not in self._renamed]

        # A pattern's columns are those of many tables, so only its own entry can name a wrong one.
        own = (e for e in selection.entries(table.name, table.ancestors) if not e.is_pattern)
        absent = {n: v for e in own for n, v in e.protections.items() if n not in table.attnums}
        had = {name for column in recorded for name in _names(column)}
        gone = had.difference(*map(_names, self._renamed))
        self._gone = {name: option for name, option in absent.items() if name in gone}
        self._misses = [
            near_misses.of_column(table, option, name, declared)
            for name, option in absent.items()
            if name not in had
        ] + [
            miss
            for miss in misses
            if (miss.is_likely or given_up)
            and not (miss.guesses and miss.guesses.keys() <= declared.keys())
        ]

        formerly = {c.present_name: sorted(_names(c) - {c.present_name}) for c in recorded}
        columns = {
            name: ProtectedColumn(option, name, matched, 0, name, tuple(formerly.get(name, ())))
            for name, (option, matched) in declared.items()
            if name in table.attnums
        }
        kept = [*self._moved, *self._renamed, *(given_up if self._misses else ())]
        self._present = columns | {column.present_name: column for column in kept}
        root = known[table.oid].columns if table.oid in known else ()
        self._dropped = [c for c in root if not c.present_name and c.name in declared]

    def protection(self, title: str) -> Protection:
        attnums, before = self._table.attnums, self._table.before
        guesses = {
            name: option
            for miss in self._misses
            for name, option in miss.guesses.items()
            if option == HASH or not (before and attnums[name] in before.key)
        }
        options = guesses | {name: column.option for name, column in self._present.items()}
        excluded = {name: 0 for name, (option, _) in self._declared.items() if option == EXCLUDE}
        excluded |= {name: attnums[name] for name in guesses if options[name] == EXCLUDE}
        excluded |= {c.name: c.attnum for c in self._of(self._table.oid) if c.option == EXCLUDE}
        warnings = [
            f"The {_ADJECTIVES[option]} column {name!r} is gone. Take it out of {option}."
            for name, option in self._gone.items()
        ]
        return Protection(options, excluded, [*self._obstacles(title)], warnings, bool(before))

    def relations(self) -> Iterator[tuple[str, ProtectedRelation]]:
        """Its members' new records."""
        table = self._table
        waiting = memory.waits_as(table.name, self._selection) if self._moved else None
        for oid, name in table.members.items():
            if columns := self._of(oid):
                names = tuple(table.attnums) if oid == table.oid and table.is_origin else ()
                yield str(oid), ProtectedRelation(str(name), columns, None, waiting, names)

    def _of(self, member: int) -> tuple[ProtectedColumn, ...]:
        attnums = self._table.columns[member]
        present = (replace(column, attnum=attnums[name]) for name, column in self._present.items())
        return (*(self._dropped if member == self._table.oid else ()), *present)

    def _covers(self, column: ProtectedColumn) -> bool:
        option, _ = self._declared.get(column.present_name, (None, None))
        return option in (column.option, EXCLUDE)

    def _outdated_names(self, column: ProtectedColumn) -> set[str]:
        """Declared names that it had. One from long ago may be another column's by now."""
        earlier = {column.name, *(set(column.former_names) - self._table.attnums.keys())}
        return self._declared.keys() & earlier - {column.present_name}

    def _obstacles(self, title: str) -> Iterator[str]:
        if self._moved:
            name, was, lists = str(self._table.name), self._moved[0].table, defaultdict(list)
            for column in self._moved:
                lists[column.option].append(column.present_name)
            options = ", ".join(f"{option}={names}" for option, names in sorted(lists.items()))
            cause = (
                "It is back without its entry" if was == name else f"It may hold the rows of {was}"
            )
            in_clear = (
                "remove those options again after one run"
                if self._table.name in self._selection.named
                else "add it without those options"
            )
            yield (
                f"{cause}, whose protected columns it would copy in clear. Put Table({name!r}, "
                f"{options}) in {title}, or leave it out with exclude_tables. To have them in "
                f"clear, {in_clear}."
            )
        for column in self._renamed:
            yield (
                f"The {_ADJECTIVES[column.option]} column {min(self._outdated_names(column))!r} is "
                f"now called {column.present_name!r}. Put that name in its {column.option}."
            )
        yield from (miss.message for miss in self._misses)
