"""Find the tables and columns that a misspelt protection may have meant."""

import difflib
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from airflow_provider_pglogical.config.names import TableName, TablePattern
from airflow_provider_pglogical.config.selection import Selection, Table
from airflow_provider_pglogical.source.protection.provenance import Selected

T = TypeVar("T")
_SIMILAR = 0.65  # by difflib's ratio: `snn` is 0.67 of `ssn`


class NearMiss(NamedTuple):
    """A protection that may have meant a table."""

    message: str
    guesses: Mapping[str, str]  # the option for each column that it may have meant
    is_likely: bool = True  # or else it holds the table up only if that would lose a protection


def of_entries(
    tables: Sequence[Selected], selection: Selection, matched: set[str], title: str
) -> dict[int, list[NearMiss]]:
    """By table. What has ever matched is not misspelt, and what does now is added to `matched`."""
    matching, found = defaultdict(list), defaultdict(list)
    for table in tables:
        lineage = map(TableName.parse, table.lineage)
        for name in {entry.name for each in lineage for entry in selection.protecting(each)}:
            matching[name].append(table)
    matched.update(matching)
    for entry in (each for each in selection.tables if each.protections):
        own = matching[entry.name]
        misses = [*_of_table_name(entry, tables, own, entry.name not in matched, title)]
        for column in entry.protections if entry.is_pattern else ():
            key = f"{entry.name} {column}"
            if any(
                column in e.attnums or (e.before and e.before.excluded.get(column)) for e in own
            ):
                matched.add(key)
            misses += _of_pattern_column(entry, column, own, key not in matched, title)
        for oid, miss in misses:
            found[oid].append(miss)
    return found


def _of_table_name(
    entry: Table, tables: Sequence[Selected], own: Sequence[Selected], is_idle: bool, title: str
) -> Iterator[tuple[int, NearMiss]]:
    """An entry that has matched before is not misspelt, but may be a table's older name."""
    if own and not entry.is_pattern:
        return
    if own:  # a pattern may well match a partition, and not its table
        alike = but_for_case(entry.pattern, {table.oid: [table.name] for table in tables})
        alike -= {table.oid for table in own}
        tables = [table for table in tables if table.oid in alike]
    guesses = {
        table.oid: {
            column: option
            for name, option in entry.protections.items()
            for column in _same_letters(name, table.attnums)
        }
        for table in tables
    }
    others = [table for table in tables if guesses[table.oid]]
    likely = set(guesses) if own else set()
    if is_idle:
        near = nearest_tables(entry.pattern, {e.oid: e.members.values() for e in others})
        likely = near or {table.oid for table in others if table.is_new}
    message = (
        f"{title} has {entry.name}, which protects columns of "
        f"{'other tables' if own else 'no table'}, and may mean this one. Correct that "
        f"entry{'' if own else ' or remove it'}, or add one for this table with its hash_columns "
        "and exclude_columns."
    )
    yield from ((e.oid, NearMiss(message, guesses[e.oid], e.oid in likely)) for e in others)


def _of_pattern_column(
    entry: Table, name: str, own: Sequence[Selected], is_idle: bool, title: str
) -> Iterator[tuple[int, NearMiss]]:
    option, lacking = entry.protections[name], [e for e in own if name not in e.attnums]
    columns = sorted({column for e in lacking for column in e.attnums} - {*entry.protections})
    near = _nearest_columns(name, columns) if is_idle else _same_letters(name, columns)
    said = f"{option} of {entry.name} in {title} names {name!r}"
    for table in lacking:
        if meant := [column for column in near if column in table.attnums]:
            how = "Correct or remove that name" if is_idle else "Add that spelling"
            message = f"{said}, and this table has {meant[0]!r}. {how}."
            yield table.oid, NearMiss(message, dict.fromkeys(meant, option))
        elif is_idle:
            message = f"{said}, which none of its tables has. Correct or remove that name."
            yield table.oid, NearMiss(message, {}, table.is_new and not near)


def of_column(table: Selected, option: str, name: str, declared: Collection[str]) -> NearMiss:
    """A name that its table lacks may mean the nearest column, or any not yet copied in clear."""
    attnums, before = table.attnums, table.before
    meant = _nearest_columns(name, attnums.keys() - declared)
    if before:
        clear = {column.attnum for column in before.mirrored if not column.hashed}
        meant += [column for column, attnum in attnums.items() if attnum not in clear]
    message = f"{option} names {name!r}, but it has {[*attnums]}. Correct its Table(...)."
    return NearMiss(message, dict.fromkeys(meant, option))


def but_for_case(pattern: TablePattern, tables: Mapping[int, Iterable[TableName]]) -> set[int]:
    """The tables with a name that a pattern matches if case is ignored."""
    folded = TablePattern(pattern.schema.casefold(), pattern.table.casefold())
    return {
        oid
        for oid, names in tables.items()
        if any(folded.matches(TableName(*map(str.casefold, name))) for name in names)
    }


def nearest_tables(pattern: TablePattern, tables: Mapping[int, Collection[TableName]]) -> set[int]:
    def score(name: TableName) -> float:
        schema = 1.0 if pattern.matches_schema(name.schema) else _ratio(pattern.schema, name.schema)
        if not pattern.matches_table(name.table):
            return min(schema, _ratio(pattern.table, name.table))
        # A table of the very name is near, whatever its schema.
        return schema if pattern.whole_schemas else max(schema, _SIMILAR)

    return but_for_case(pattern, tables) or set(
        _best({oid: max(map(score, names)) for oid, names in tables.items()})
    )


def _nearest_columns(name: str, columns: Iterable[str]) -> list[str]:
    return _best({column: _ratio(name, column) for column in columns})


def _same_letters(name: str, columns: Iterable[str]) -> list[str]:
    """The columns that differ from a name in no more than case and punctuation."""
    return [column for column in columns if _letters(column) == _letters(name)]


def _best(scores: Mapping[T, float]) -> list[T]:
    best = max([_SIMILAR, *scores.values()])
    return [key for key, score in scores.items() if score == best]


def _ratio(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, _letters(one), _letters(other)).ratio()


@functools.lru_cache(maxsize=1 << 16)
def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or name
