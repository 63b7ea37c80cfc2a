"""Long logs made by repeating a real segment, counts of a store's requests, and bases' rows."""

import contextlib
from collections import Counter
from dataclasses import replace
from unittest import mock

from airflow_provider_pglogical.log import data_files
from airflow_provider_pglogical.log.formats import TableEntry
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.log.table_log import table_logs
from airflow_provider_pglogical.protocol.lsn import LSN


def tables(count):
    columns = "id int PRIMARY KEY, n int, amount numeric(12,2), at timestamptz, note varchar(99)"
    return "".join(f"CREATE TABLE t{number} ({columns});" for number in range(count))


def renamed(definition, name):
    return replace(definition, name=name)


def following(manifest, changed=(), chunk=None):
    """The next manifest, in which each of the `changed` tables has this chunk."""
    lsn = LSN(manifest.end.lsn + 100)

    def entry(name, old):
        chunks = (replace(chunk, first_lsn=lsn, last_lsn=lsn),) if name in changed else ()
        if not (chunks or old.chunks or old.truncations or old.former):
            return old
        return TableEntry(
            old.definition, old.last_break, (), chunks, (), manifest.link(name), old.last_loss
        )

    return replace(
        manifest,
        number=manifest.number + 1,
        start=manifest.end,
        end=manifest.end.at(lsn + 100),
        attempt=None,
        tables={name: entry(name, old) for name, old in manifest.tables.items()},
        departed={name: entry(name, old) for name, old in manifest.departed.items()},
    )


@contextlib.contextmanager
def requests():
    """Counts by verb and folder."""
    counts = Counter()

    def counted(verb):
        def call(store, path="", *arguments, real=getattr(Store, verb)):  # noqa: B008
            paths = list(path) if verb == "delete" else [path]
            counts.update((verb, each.partition("/")[0]) for each in paths)
            return real(store, paths if verb == "delete" else path, *arguments)

        return call

    verbs = {verb: counted(verb) for verb in ("get", "put", "create", "list", "delete")}
    with mock.patch.multiple(Store, **verbs):
        yield counts


def assert_base_equal(rig, table="t"):
    """For a table of integers and text that has not changed since its last snapshot."""
    table_log, rows = table_logs(rig.log)[f"public.{table}"], Counter()
    assert table_log.is_whole
    for part in (part for base in table_log.stored_bases for part in base.parts):
        batch = data_files.read(rig.log.store, part.extent)
        rows.update(zip(*batch.to_pydict().values(), strict=True))
    columns = (f"convert_to({each.name}::text, 'UTF8')" for each in table_log.definition.mirrored)
    assert rows == Counter(rig.query(f"SELECT {', '.join(columns)} FROM {table}"))
