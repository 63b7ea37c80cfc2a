"""Find the tables and columns that a misspelt protection may have meant."""

import difflib
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_provider_pglogical.config.names import TableName, TablePattern
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.log.definition import Definition

_SIMILAR = 0.65  # by difflib's ratio: `snn` is 0.67 of `ssn`


class Selected(NamedTuple):
    """A selected table, as far as its protection depends on the catalog."""

    oid: int
    name: TableName
    members: Mapping[int, TableName]  # itself and its partitions
    is_partitioned: bool
    ancestors: Collection[str]
    columns: Mapping[int, Mapping[str, int]]  # each member's attnums, by name
    before: Definition | None  # as of the last capture, if that could follow it
    is_new: bool  # no table of its OID or its name was followed then
    is_recent: bool  # it was made since the last capture
    was_partition: bool  # as far as the catalog shows, and the last capture does not

    @property
    def attnums(self) -> Mapping[str, int]:
        return self.columns[self.oid]

    @property
    def sheds_tables(self) -> bool:
        """Whether tables that no capture saw may have been its partitions, or have had its name."""
        return self.is_partitioned or (self.is_recent and not self.is_new)

    @property
    def lineage(self) -> list[TableName]:
        return [self.name, *map(TableName.parse, self.ancestors)]


@dataclass(frozen=True)
class Doubt:
    """A protection that may have meant a table."""

    message: str
    guesses: Mapping[str, str] = field(default_factory=dict)  # the option for each such column
    # If it is not near, it holds up only a new table, or one that would lose a protection.
    near: bool = True
    holds_new: bool = True


def resembling(pattern: TablePattern, tables: Iterable[Selected]) -> list[Selected]:
    """The tables that a pattern matches but for case, or else those with the nearest name."""
    tables = list(tables)
    if alike := [
        table for table in tables if matches_but_for_case(pattern, table.members.values())
    ]:
        return alike
    scores = [max(_score(pattern, name) for name in table.members.values()) for table in tables]
    best = max([_SIMILAR, *scores])
    return [table for table, score in zip(tables, scores, strict=True) if score == best]


def matches_but_for_case(pattern: TablePattern, names: Iterable[TableName]) -> bool:
    folded = TablePattern(pattern.schema.casefold(), pattern.table.casefold())
    return any(folded.matches(TableName(e.schema.casefold(), e.table.casefold())) for e in names)


def _score(pattern: TablePattern, name: TableName) -> float:
    """A table of the very name is near, whatever its schema."""
    same_schema, same_table = pattern.matches_schema(name.schema), pattern.matches_table(name.table)
    schema = 1.0 if same_schema else _ratio(pattern.schema, name.schema)
    table = 1.0 if same_table else _ratio(pattern.table, name.table)
    return max(schema, _SIMILAR) if same_table and not pattern.whole_schemas else min(schema, table)


def _ratio(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, _letters(one), _letters(other)).ratio()


@functools.lru_cache(maxsize=1 << 16)
def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or name


def nearest_columns(name: str, columns: Iterable[str], *, alike_only: bool = False) -> list[str]:
    """`alike_only` asks for those that differ in no more than case and punctuation."""
    if alike_only:
        return [column for column in columns if _letters(column) == _letters(name)]
    scores = {column: _ratio(name, column) for column in columns}
    best = max([_SIMILAR, *scores.values()])
    return [column for column, score in scores.items() if score == best]


class NearMisses:
    """The doubts that some entries raise. Those of a name's own columns are not among them."""

    def __init__(
        self, tables: Sequence[Selected], matched: Iterable[str], title: str = "tables"
    ) -> None:
        self._tables, self._title = tables, title
        self.matched = set(matched)

    def of(self, entry: Table, matching: Sequence[Selected]) -> Iterator[tuple[Selected, Doubt]]:
        if matching:
            self.matched.add(entry.name)
        yield from self._of_name(entry, {table.oid for table in matching})
        for column, option in entry.protections.items() if entry.is_pattern else ():
            yield from self._of_column(entry, option, column, matching)

    def _of_name(self, entry: Table, matching: set[int]) -> Iterator[tuple[Selected, Doubt]]:
        """An entry that has matched before is not misspelt, but may be a table's older name."""
        if matching and not entry.is_pattern:
            return
        others = [table for table in self._tables if table.oid not in matching]
        if matching:  # a pattern may well match a partition, and not its table
            others = [e for e in others if matches_but_for_case(entry.pattern, [e.name])]
        guesses = {
            table.oid: {
                column: option
                for name, option in entry.protections.items()
                for column in nearest_columns(name, table.attnums, alike_only=True)
            }
            for table in others
        }
        others, idle = [e for e in others if guesses[e.oid]], entry.name not in self.matched
        alike = others if matching else []
        near = {table.oid for table in (resembling(entry.pattern, others) if idle else alike)}
        for table in others:
            message = (
                f"{self._title} has {entry.name}, which protects columns of "
                f"{'other tables' if matching else 'no table'}, and may mean this one. Correct "
                f"that entry{'' if matching else ' or remove it'}, or add one for this table "
                "with its hash_columns and exclude_columns."
            )
            yield table, Doubt(message, guesses[table.oid], table.oid in near, idle and not near)

    def _of_column(
        self, entry: Table, option: str, name: str, matching: Sequence[Selected]
    ) -> Iterator[tuple[Selected, Doubt]]:
        key = f"{entry.name} {name}"
        if any(name in e.attnums or (e.before and e.before.excluded.get(name)) for e in matching):
            self.matched.add(key)
        idle, lacking = key not in self.matched, [e for e in matching if name not in e.attnums]
        columns = {column for table in lacking for column in table.attnums} - {*entry.protections}
        near = nearest_columns(name, sorted(columns), alike_only=not idle)
        said = f"{option} of {entry.name} in {self._title} names {name!r}"
        for table in lacking:
            if own := [column for column in near if column in table.attnums]:
                how = "Correct or remove that name" if idle else "Add that spelling"
                message = f"{said}, and this table has {own[0]!r}. {how}."
                yield table, Doubt(message, dict.fromkeys(own, option))
            elif idle:
                message = f"{said}, which none of its tables has. Correct or remove that name."
                yield table, Doubt(message, near=False, holds_new=not near)
