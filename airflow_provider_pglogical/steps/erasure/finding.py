"""Search the source, the log and the sinks until all traces of the rows to erase are known.

A key that one place tells may lead to more rows in another, so each is searched until it has been
asked for every key.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
from cryptography.fernet import Fernet

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import PglogicalError, TransientError, raise_all
from airflow_provider_pglogical.kernel.erasure import lives, logged
from airflow_provider_pglogical.kernel.erasure.sieve import Sieve, Trace, first_texts, normal
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.log.erasures import Subject
from airflow_provider_pglogical.plan.job_specs import SearchJob
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.source import presence
from airflow_provider_pglogical.spark.erase import TableFindings, seal, unseal
from airflow_provider_pglogical.steps.capture import capture
from airflow_provider_pglogical.steps.erasure import subjects
from airflow_provider_pglogical.steps.erasure.log_files import LogFiles
from airflow_provider_pglogical.wording import counted

LOG = ""  # among the names of sinks
_CAPTURES = 5


@dataclass
class Hunt:
    """What is known so far of one subject's rows."""

    subject: Subject
    spelt: list[str]  # the given values, as the source prints them
    traces: dict[str, list[Trace]] = field(default_factory=dict)  # by place
    asked: dict[str, set[str]] = field(default_factory=dict)  # the keys, by place
    at_source: set[str] = field(default_factory=set)
    checked: set[str] = field(default_factory=set)  # the keys that the source was asked for

    def lacks(self, place: str) -> bool:
        return place not in self.asked or not self.subject.lives.keys() <= self.asked[place]

    def question(self, place: str) -> Subject:
        """With the keys that have been followed at any time, and those that are values."""
        subject, keys = self.subject, self.asked.setdefault(place, set())
        keys.update(subject.lives, subject.values if subject.key == (subject.column,) else ())
        return replace(subject, lives=dict.fromkeys(keys, ()))

    def note(self, place: str, traces: list[Trace]) -> None:
        self.traces[place] = traces
        self.conclude()

    def conclude(self) -> None:
        everything = [trace for each in self.traces.values() for trace in each]
        found = lives.of(self.subject, everything, self.at_source)
        self.subject = replace(self.subject, lives=found)


class Finding:
    """One search for the rows that have some values. It changes nothing but by capturing."""

    def __init__(
        self,
        bound: BoundPipeline,
        connection: Connection,
        columns: Mapping[str, str],
        values: Sequence[str],
    ) -> None:
        self._bound, self._connection, self.hash_key = bound, connection, bound.hash_key()
        capture(bound)
        self.files, self.sinks = LogFiles(bound.log), subjects.SinkTables(bound)
        found = subjects.find(columns, self.files, self.sinks)
        self.hunts = [self._hunt(subject, values) for subject in found]
        self.tables: dict[str, list[TableFindings]] = {}  # by sink

    def run(self) -> None:
        """It ends at a head that is later than the source's word that it has none of the rows."""
        for _ in range(_CAPTURES):
            for hunt in self.hunts:
                self._require_gone(hunt)
            capture(self._bound)
            self.files = LogFiles(self._bound.log)
            for hunt in (each for each in self.hunts if each.subject.is_current):
                hunt.subject = replace(hunt.subject, end=self.files.head.end)
                hunt.asked.pop(LOG, None)
            self._search()
            if all(lives.unended(e.subject).lives.keys() <= e.checked for e in self.hunts):
                raise_all(
                    f"A prepared transaction changes rows of {each.subject.tables[-1]} that are to "
                    "be erased. Commit it or roll it back, and run this again."
                    for each in self.hunts
                    if self.files.undecided(Sieve(each.subject, self.hash_key))
                )
                return
        raise TransientError("The source keeps getting new rows with these values. Retry.")

    def _hunt(self, subject: Subject, values: Sequence[str]) -> Hunt:
        spelt, sought = (
            presence.spelt(self._connection, subject.column.column, values),
            subject.column,
        )
        texts = Sieve(subject, self.hash_key).in_form(pa.array(spelt, pa.string()), sought)
        return Hunt(replace(subject, values=tuple(normal(texts, sought.column).to_pylist())), spelt)

    def _search(self) -> None:
        """The log comes first, since a sink takes a job."""
        while True:
            if due := [each for each in self.hunts if each.lacks(LOG)]:
                for hunt in due:
                    hunt.note(LOG, self.files.traces(Sieve(hunt.question(LOG), self.hash_key)))
            elif sink := next(filter(self._is_due, self._bound.pipeline.sinks), None):
                self._search_sink(sink)
            else:
                return

    def _is_due(self, sink: Sink) -> bool:
        return any(
            hunt.lacks(sink.name) and self.sinks.targets(sink.name, hunt.subject.tables)
            for hunt in self.hunts
        )

    def _search_sink(self, sink: Sink) -> None:
        questions, key = [e.question(sink.name) for e in self.hunts], Fernet.generate_key().decode()
        targets = tuple(self.sinks.targets(sink.name, each.tables) for each in questions)
        answer = self._bound.run(SearchJob(sink, targets, seal(questions, key), key), str, sink)
        self.tables[sink.name] = tables = unseal(list[TableFindings], answer, key)
        for number, hunt in enumerate(self.hunts):
            hunt.note(
                sink.name, [t for each in tables if each.subject == number for t in each.traces]
            )

    def _require_gone(self, hunt: Hunt) -> None:
        """A row that the source still has would be copied again, and its changes need its past."""
        head, subject = self.files.head, lives.unended(hunt.subject)
        hunt.checked |= subject.lives.keys()
        entry = head.entry(name := subject.tables[-1])
        if not (entry and head.follows(name) and subject.is_current):
            return
        table, first = entry.definition, subject.key[0]
        among: list[tuple[Column, Collection[str] | None]] = []
        if column := table.by_attnum.get(subject.column.column.attnum):
            among.append((column, hunt.spelt))
        if subject.lives:
            among.append((first.column, None if first.hashed else first_texts(subject)))
        attnums = {e.column.attnum for e in (subject.column, *subject.key)} & table.by_attnum.keys()
        sieve, found = Sieve(subject, self.hash_key), list[Trace]()
        for rows in presence.rows(self._connection, table, attnums, among) if among else ():
            found += (trace for _, trace in logged.in_part(table, None, "state", sieve, rows))
        hunt.at_source |= {trace.key for trace in found if trace.key is not None}
        hunt.conclude()
        wanted = lives.unended(hunt.subject).lives
        if left := Counter(each.matches for each in found if each.matches or each.key in wanted):
            others = f", of which {left[False]:,} had one of the values earlier" * bool(left[False])
            raise PglogicalError(
                f"The source still has {counted(left.total(), 'row')} of {name} to erase{others}. "
                "The pipeline would copy them again, so nothing was erased. Delete them at the "
                "source, and run this again."
            )
