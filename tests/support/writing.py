"""A sink's writer, taken through its steps by hand. Its table has the columns `id`, `n` and `v`."""

import pickle
import re
from dataclasses import replace

import pyarrow as pa

from airflow_provider_pglogical import Table
from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.edit import ADDRESS, Edit, Lookup
from airflow_provider_pglogical.kernel.tasks import InProcess
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.plan.job_specs import Secrets
from airflow_provider_pglogical.sinks.access import access_to
from airflow_provider_pglogical.sinks.interface import Commit
from tests.support.spark import Pickling

TARGET = "public.t"


class Writing:
    def __init__(self, rig, key=(1,)):
        rig.start("CREATE TABLE unused (id int PRIMARY KEY)")
        self.rig, (self.sink,) = rig, rig.pipeline.sinks
        number, text = ("int", "string") if self.sink.typed else ("integer", "text")
        fields = Field(1, "id", number), Field(2, "n", number), Field(3, "v", text)
        self.layout = Layout(TARGET, fields, key, self.sink.typed, nearest=self.sink.typed)

    def open(self):
        """The writer of a new job."""
        secrets = Secrets(databases={"target": self.rig.postgres("target")})
        access = access_to(self.sink, self.rig.pipeline.log_uri, secrets)
        return access.open_writer(Pickling(self.rig.spark), self.rig.log)

    def next_commit(self, writer, layout=None, *, replace_rows=False):
        previous, head = writer.watermark(TARGET), self.rig.log.head()
        mark = Watermark("log", "owner", TARGET, head.end, head.end, 1, self.layout)
        if previous:
            mark = replace(previous, commit=previous.commit + 1, layout=layout or previous.layout)
        return Commit(previous, mark, Table("t"), replace_rows or not previous)

    def write(self, writer, add=(), remove=(), **how):
        """A whole commit, which must succeed."""
        commit = self.next_commit(writer, **how)
        self.publish(writer, commit, self.prepare(writer, commit, add, remove))
        return commit.watermark

    def prepare(self, writer, commit, add=(), remove=()):
        """All steps before `publish`, with one task for each half of the edit."""
        draft = writer.begin(commit)
        edits = [Edit(add=self.batch(add, commit.layout))] if add else []
        edits += [Edit(remove=self.removal(draft, remove))] if remove else []
        staged = [sent(sent(draft).stage([edit])) for edit in edits]
        return sent(draft.finish(staged, commit.watermark, InProcess()))

    def publish(self, writer, commit, finished):
        writer.publish(commit, finished)
        for error in writer.end_batch([]).values():
            raise error

    def batch(self, rows, layout=None):
        columns = (pa.array(values) for values in zip(*rows, strict=True))
        named = {records.value(attnum): values for attnum, values in enumerate(columns, 1)}
        return records.to_rows(named, layout or self.layout, len(rows))

    def removal(self, draft, rows):
        """These stored rows, in the form that this writer finds them by."""
        stored = draft.stored_rows()
        if not stored.addressed:
            return self.batch(rows).select(["id"]) if self.layout.key else self.batch(rows)
        found = [row for batch in scanned(stored, Lookup(["id"])) for row in batch.to_pylist()]
        found = [found.pop([each["id"] for each in found].index(row[0])) for row in rows]
        return pa.record_batch({ADDRESS: [row[ADDRESS] for row in found]})

    def rename_v_by_hand(self):
        """In a lake, in the JSON of its metadata, which takes no Spark."""
        if not self.sink.typed:
            self.rig.target("ALTER TABLE t RENAME v TO w")
        for file in self.rig.folder.glob("*/public/t/*/*.json"):
            file.write_text(re.sub(r'(name\\?": ?\\?")v\b', r"\1w", file.read_text()))
            file.with_name(f".{file.name}.crc").unlink(missing_ok=True)

    def committed(self, names=("id", "n", "v")):
        """The watermark and the rows that another job finds."""
        with self.open() as writer, writer.reading(TARGET) as (mark, stored):
            assert writer.watermark(TARGET) == mark
            return mark, rows_of(stored, Lookup(names))


def sent(value):
    """As a task gets it, or the driver gets it back."""
    return pickle.loads(pickle.dumps(value))


def scanned(stored, lookup):
    return [batch for reader in stored.scan(lookup) for batch in sent(reader)()]


def rows_of(stored, lookup):
    """Sorted tuples, whose numbers are numbers in any sink."""
    batches = (batch.select(lookup.columns).to_pylist() for batch in scanned(stored, lookup))
    rows = (row.values() for batch in batches for row in batch)
    return sorted(tuple(int(v) if str(v).isdigit() else v for v in row) for row in rows)
