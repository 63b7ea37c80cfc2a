"""From the tables and columns that a user names to what is looked for in the log and the sinks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.names import TableName, TablePattern
from airflow_provider_pglogical.config.validation import require
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.log.erasures import Sought, Subject
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.plan import planner
from airflow_provider_pglogical.protocol import oids
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.steps.erasure.log_files import LogFiles
from airflow_provider_pglogical.wording import some

# In place of a key that nothing remembers. No row has it, so each goes by its own value.
UNKNOWN_KEY = (Sought(Column(0, "", oids.TEXT, "", oids.TEXT, -1), ("",), hashed=False),)


class SinkTables:
    """The tables that each sink has, or is about to have, by their source names."""

    def __init__(self, bound: BoundPipeline) -> None:
        pipeline, definitions = bound.pipeline, bound.log.head().definitions.values()
        self.marks = {e.name: receipts.read(bound.log, e).watermarks for e in pipeline.sinks}
        self._planned = {
            sink.name: planner.layouts(sink, pipeline.selection, definitions).usable
            for sink in pipeline.sinks
        }

    def layouts(self, sink: str, name: str) -> list[Layout]:
        mark, planned = self.marks[sink].get(name), self._planned[sink].get(name)
        return [each for each in (mark.layout if mark else None, planned) if each]

    def targets(self, sink: str, names: Sequence[str]) -> tuple[str, ...]:
        """A table that has just got another name in the sink has both."""
        return tuple(sorted({each.target for name in names for each in self.layouts(sink, name)}))

    @property
    def names(self) -> set[str]:
        return {name for marks in self.marks.values() for name in marks}


def find(columns: Mapping[str, str], files: LogFiles, sinks: SinkTables) -> list[Subject]:
    """Without their values. A table has one for each key that the log knows it to have had."""
    known = sorted({*files.head.entries, *files.changing, *sinks.names})
    relations = {name: entry.definition.relation for name, entry in files.head.entries.items()}
    subjects: list[Subject] = []
    for table, column in columns.items():
        pattern = TablePattern.parse(table)
        names = [name for name in known if pattern.matches(TableName.parse(name))]
        require(names, f"The pipeline has no table {pattern}. It has: {some(known, 20)}.")
        groups = {relations.get(name, name): {name} for name in names}
        for name in relations.keys() & known:
            groups.get(relations[name], set()).add(name)  # it was renamed
        for group in groups.values():
            present_last = sorted(group, key=lambda name: (name in files.head.tables, name))
            subjects += _Table(present_last, files, sinks).subjects(column)
    return subjects


@dataclass(frozen=True)
class _Table:
    """All that is remembered of one table's columns."""

    names: Sequence[str]
    files: LogFiles
    sinks: SinkTables

    def subjects(self, column_name: str) -> Iterator[Subject]:
        column, head = self._column(column_name), self.files.head
        new = partial(Subject, tuple(self.names), self._relation, column, epochs=self.files.epochs)
        if not self._definitions:
            yield new(UNKNOWN_KEY, keyed=True, end=head.end)
            return
        present = self._key(self._definitions[-1][0])
        for key, (table, end) in {self._key(e[0]): e for e in self._definitions}.items():
            whole = [column, *(self._sought(table.relation, each) for each in table.mirrored)]
            yield new(
                key or tuple(dict.fromkeys(whole)),
                keyed=bool(key),
                end=head.end if key == present else end,
                is_current=key == present,
            )

    @cached_property
    def _definitions(self) -> list[tuple[Definition, Position]]:
        """Oldest first. Of a table that the log has forgotten, a sink's layout is one."""
        found = [each for name in self.names for each in self.files.definitions(name)]
        stored = (each for each in self._layouts if not each.changelog)
        return found or [(_as_definition(each), self.files.head.end) for each in stored][:1]

    @cached_property
    def _layouts(self) -> list[Layout]:
        sinks = self.sinks
        return [e for sink in sinks.marks for name in self.names for e in sinks.layouts(sink, name)]

    @cached_property
    def _marks(self) -> list[Watermark]:
        return [own[n] for own in self.sinks.marks.values() for n in self.names if n in own]

    @property
    def _relation(self) -> int:
        return self._definitions[-1][0].relation if self._definitions else 0

    def _column(self, name: str) -> Sought:
        """A present column, or one that a sink has kept."""
        tables = [table for table, _ in reversed(self._definitions)]
        tables += [_as_definition(each) for each in self._layouts if not each.changelog]
        known = [(table.relation, column) for table in tables for column in table.mirrored]
        known += [
            (each.relation, Column(each.attnum, each.name, oids.TEXT, "", oids.TEXT, -1))
            for mark in self._marks
            for each in mark.clear_columns or ()
        ]
        names = list(dict.fromkeys(column.name for _, column in known))
        name = name if name in names else name.lower()
        require(
            name in names,
            f"Neither the log nor a sink has a column {name!r} of {self.names[-1]}. They have: "
            f"{some(names, 20)}. Name one of those, such as its key.",
        )
        return self._sought(*next(each for each in known if each[1].name == name))

    def _key(self, table: Definition) -> tuple[Sought, ...]:
        columns = [table.by_attnum.get(n) for n in table.key or table.unique_columns]
        key = tuple(self._sought(table.relation, e) for e in columns if e and e.mirrored)
        return key if len(key) == len(columns) else ()

    def _sought(self, relation: int, column: Column) -> Sought:
        """As the newest definition has it, with every name that it has had."""
        same = [t for t, _ in reversed(self._definitions) if t.relation == self._relation]
        attnum = column.attnum
        if relation != self._relation:  # that was another table, so only the name tells
            namesakes = (c for table in same for c in table.columns if c.name == column.name)
            attnum = next((each.attnum for each in namesakes), 0)
        versions = [table.by_attnum[attnum] for table in same if attnum in table.by_attnum]
        former = (e for mark in self._marks for e in reversed(mark.clear_columns or ()))
        names = [each.name for each in versions] + [column.name]
        names += [e.name for e in former if (e.relation, e.attnum) == (self._relation, attnum)]
        hashed = any(each.hashed for each in (column, *versions)) or any(
            each.hash_key_id and not each.withheld.keys().isdisjoint(names)
            for each in self._layouts
        )
        newest = next(iter(versions), replace(column, attnum=attnum))
        return Sought(newest, tuple(dict.fromkeys(names)), hashed)


def _as_definition(layout: Layout) -> Definition:
    columns = (
        Column(f.attnum, f.name, f.base_oid, "", f.base_oid, -1, hashed=f.hashed)
        for f in layout.source_fields
    )
    return Definition(layout.target, layout.relation, tuple(columns), 0, layout.source_key, ())
