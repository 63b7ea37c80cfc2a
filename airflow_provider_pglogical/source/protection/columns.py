"""Which columns of each table one list of entries hashes or excludes, through renames and typos."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import EXCLUDE, HASH, Selection
from airflow_provider_pglogical.log.protections import (
    Protected,
    ProtectedColumn,
    ProtectedRelation,
)
from airflow_provider_pglogical.source.protection import former_partitions, memory
from airflow_provider_pglogical.source.protection.near_misses import (
    Doubt,
    NearMisses,
    Selected,
    nearest_columns,
)

_ADJECTIVES = {EXCLUDE: "excluded", HASH: "hashed"}


@dataclass
class Verdict:
    """What is to be kept of one table's columns."""

    options: dict[str, str] = field(default_factory=dict)  # by each column's present name
    excluded: dict[str, int] = field(default_factory=dict)  # as in `Definition`
    obstacles: list[str] = field(default_factory=list)  # why it waits
    warnings: list[str] = field(default_factory=list)


def is_released(relation: ProtectedRelation, table: TableName, selection: Selection) -> bool:
    """Whether an entry has been added for a table that waited for one.

    An entry that was there before is no answer: it was written for another table of that name.
    """
    return relation.waits_as == str(table) and table in selection.named


def waits_as(table: TableName, selection: Selection) -> str | None:
    return None if table in selection.named else str(table)


def judge(
    tables: Sequence[Selected],
    selection: Selection,
    record: Protected,
    title: str,
    left_out: Iterable[TableName] = (),
) -> tuple[dict[int, Verdict], Protected]:
    """Each table's verdict by its OID, and the new record.

    `title` names the entries for people. One that matches a table in `left_out` is not misspelt.
    """
    matched = {e.name for name in left_out for e in selection.protecting(name)}
    near_misses, doubts = NearMisses(tables, [*record.matched, *matched], title), defaultdict(list)
    matching = defaultdict(list)
    for table in tables:
        for name in {e.name for each in table.lineage for e in selection.protecting(each)}:
            matching[name].append(table)
    for entry in (each for each in selection.tables if each.protections):
        for table, doubt in near_misses.of(entry, matching[entry.name]):
            doubts[table.oid].append(doubt)
    members = {str(oid) for table in tables for oid in table.members}
    relations = {
        oid: e if oid in members else memory.away(e) for oid, e in record.relations.items()
    }
    verdicts = {}

    def settle(table: Selected) -> None:
        judged = _Table(table, selection, title, relations, doubts[table.oid])
        verdicts[table.oid] = judged.verdict()
        for oid in table.members:
            relations.pop(str(oid), None)
        relations.update(judged.relations())

    for table in (each for each in tables if each.sheds_tables):
        settle(table)
    roots = former_partitions.roots(tables, relations)
    for table in (each for each in tables if not each.sheds_tables):
        if inherited := former_partitions.inherited(table, roots):
            relations.setdefault(str(table.oid), inherited)
        settle(table)
    return verdicts, Protected(relations, tuple(sorted(near_misses.matched)))


def _names(column: ProtectedColumn) -> set[str]:
    return {column.name, *column.former_names}


class _Table:
    """One table's declared columns, beside those that its members had protected before."""

    def __init__(
        self,
        table: Selected,
        selection: Selection,
        title: str,
        known: Mapping[str, ProtectedRelation],
        doubts: Sequence[Doubt],
    ) -> None:
        self._table, self._selection, self._title = table, selection, title
        self._declared = selection.protections(table.name, table.ancestors)
        self._members = [known[str(oid)] for oid in table.members if str(oid) in known]
        self._before = {c.present_name: c for each in self._members for c in each.columns}
        self._known = {name for e in self._members for c in e.columns for name in _names(c)}
        root = known.get(str(table.oid))
        columns = root.columns if root else ()
        self._dropped = [c for c in columns if not c.present_name and c.name in self._declared]
        undeclared = {
            column.present_name: column
            for member in self._members
            if not is_released(member, table.name, selection)
            for column in member.columns
            if column.present_name in table.attnums
            and not self._covers(column.present_name, column.option)
        }.values()
        lineage = set(map(str, table.lineage))
        self._moved = [c for c in undeclared if c.was_away or c.table not in lineage]
        stayed = [column for column in undeclared if column not in self._moved]
        self._renamed = [column for column in stayed if self._outdated_names(column)]
        given_up = [column for column in stayed if column not in self._renamed]
        self._doubts = [
            *self._misspelt(),
            *(
                doubt
                for doubt in doubts
                if not (doubt.guesses and all(map(self._declared.__contains__, doubt.guesses)))
                and (doubt.near or given_up or (doubt.holds_new and table.is_new))
            ),
        ]
        self._kept = [*self._moved, *self._renamed, *(given_up if self._doubts else ())]

    def verdict(self) -> Verdict:
        attnums, before = self._table.attnums, self._table.before
        key = before.key if before else ()
        guesses = {
            name: option
            for doubt in self._doubts
            for name, option in doubt.guesses.items()
            if option == HASH or attnums[name] not in key
        }
        columns = self._columns()
        options = guesses | {column.present_name: column.option for column in columns}
        excluded = {name: 0 for name, (option, _) in self._declared.items() if option == EXCLUDE}
        excluded |= {name: attnums[name] for name in guesses if options[name] == EXCLUDE}
        excluded |= {c.name: c.attnum for c in (*self._dropped, *columns) if c.option == EXCLUDE}
        return Verdict(options, excluded, list(self._obstacles()), list(self._warnings()))

    def relations(self) -> dict[str, ProtectedRelation]:
        table, columns = self._table, self._columns()
        waiting = waits_as(table.name, self._selection) if self._moved else None

        def relation(oid: int) -> ProtectedRelation:
            own = [replace(c, attnum=table.columns[oid][c.present_name]) for c in columns]
            if oid != table.oid:
                return ProtectedRelation(str(table.members[oid]), tuple(own), waits_as=waiting)
            names = tuple(table.attnums) if table.sheds_tables else ()
            return ProtectedRelation(str(table.name), (*self._dropped, *own), None, waiting, names)

        return {str(oid): each for oid in table.members if (each := relation(oid)).columns}

    def _columns(self) -> list[ProtectedColumn]:
        attnums = self._table.attnums
        columns = {
            name: ProtectedColumn(option, name, table, attnums[name], name, self._formerly(name))
            for name, (option, table) in self._declared.items()
            if name in attnums
        }
        columns |= {c.present_name: replace(c, attnum=attnums[c.present_name]) for c in self._kept}
        return list(columns.values())

    def _outdated_names(self, column: ProtectedColumn) -> set[str]:
        """Declared names that it had. One from long ago may be another column's by now."""
        earlier = {column.name, *(set(column.former_names) - self._table.attnums.keys())}
        return self._declared.keys() & earlier - {column.present_name}

    def _formerly(self, name: str) -> tuple[str, ...]:
        return tuple(sorted(_names(self._before[name]) - {name})) if name in self._before else ()

    def _covers(self, name: str, option: str) -> bool:
        return name in self._declared and self._declared[name][0] in (option, EXCLUDE)

    def _own(self) -> dict[str, str]:
        """The options of its own entry. A pattern's columns are those of many tables."""
        entries = self._selection.entries(self._table.name, self._table.ancestors)
        return {k: v for e in entries if not e.is_pattern for k, v in e.protections.items()}

    def _misspelt(self) -> Iterator[Doubt]:
        """Such a name may mean the nearest column, or any that has not been copied in clear."""
        attnums, before = self._table.attnums, self._table.before
        clear = {c.attnum for c in before.mirrored if not c.hashed} if before else attnums.values()
        for name, option in self._own().items():
            if name not in attnums and name not in self._known:
                meant = nearest_columns(name, attnums.keys() - self._declared.keys())
                meant += [column for column, attnum in attnums.items() if attnum not in clear]
                message = (
                    f"{option} names {name!r}, but it has {[*attnums]}. Correct its Table(...)."
                )
                yield Doubt(message, dict.fromkeys(meant, option))

    def _obstacles(self) -> Iterator[str]:
        if self._moved:
            yield self._lacks_entry()
        for column in self._renamed:
            name = min(self._outdated_names(column))
            yield (
                f"The {_ADJECTIVES[column.option]} column {name!r} is now called "
                f"{column.present_name!r}. Put that name in its {column.option}."
            )
        yield from (doubt.message for doubt in self._doubts)

    def _lacks_entry(self) -> str:
        name, lists = str(self._table.name), defaultdict(list)
        for column in self._moved:
            lists[column.option].append(column.present_name)
        options = ", ".join(f"{option}={names}" for option, names in sorted(lists.items()))
        in_clear = (
            "remove those options again after one run"
            if self._table.name in self._selection.named
            else "add it without those options"
        )
        was = self._moved[0].table
        cause = f"It may hold the rows of {was}" if was != name else "It is back without its entry"
        return (
            f"{cause}, whose protected columns it would copy in clear. Put Table({name!r}, "
            f"{options}) in {self._title}, or leave it out with exclude_tables. To have them in "
            f"clear, {in_clear}."
        )

    def _warnings(self) -> Iterator[str]:
        own = self._own()
        for name, option in own.items():
            renamed = any(name in _names(column) for column in self._renamed)
            if name in self._known and name not in self._table.attnums and not renamed:
                yield f"The {_ADJECTIVES[option]} column {name!r} is gone. Take it out of {option}."
