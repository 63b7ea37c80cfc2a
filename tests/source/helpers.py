"""What the tests of the source share. None of it needs a sink."""

import re
from collections import Counter

from airflow_provider_pglogical.log import bases, data_files
from airflow_provider_pglogical.log.table_log import table_logs
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.steps import check, negotiate, setup


def run(rig, script="", **options):
    """A run's steps up to the sinks. Returns the tables that were read from the source."""
    rig.sql(script)
    rig.configure(**options)
    setup.create(rig.bound)
    negotiate.negotiate(rig.bound)
    rig.capture()
    report = rig.snapshot()
    assert not report.failures
    return {name.removeprefix("public.") for name in report.rows}


def problems(rig, **options):
    rig.configure(**options)
    return list(check.source_problems(rig.bound))


def obey(rig, problem):
    """Run the SQL that a message names."""
    rig.sql(re.search(r"run: (.*;)", problem)[1])


def definition(rig, table):
    return rig.log.head().definitions[f"public.{table}"]


def operations(rig, table):
    return [change["operation"] for change in rig.changes() if change["table"] == f"public.{table}"]


def logged(rig, table, column="id"):
    """One integer column's values, by the table's bases and the changes since."""
    name, values = f"public.{table}", Counter()
    table_log = table_logs(rig.log)[name]
    assert table_log.is_whole
    attnum = next(each.attnum for each in table_log.definition.mirrored if each.name == column)
    for base in (each for each in bases.current(rig.log) if each.definition.name == name):
        for part in base.parts if base.position >= table_log.base.position else ():
            rows = data_files.read(rig.log.store, part.extent)
            values.update(map(int, rows[str(attnum)].to_pylist()))
    for change in rig.changes():
        if (
            change["table"] == name
            and LSN.parse(change["commit_lsn"]) >= table_log.base.position.lsn
        ):
            if change["operation"] == "truncate":
                values.clear()
            elif change["operation"] != "insert":
                values[int((change.get("old") or change["new"])[column])] -= 1
            if change.get("new"):
                values[int(change["new"][column])] += 1
    return sorted(values.elements())


def at_source(rig, table, where="true", column="id"):
    return sorted(row[0] for row in rig.query(f"SELECT {column} FROM {table} WHERE {where}"))


def publications(rig):
    """Differs after any DDL on a publication, even if another undoes it."""
    catalogs = "pg_publication", "pg_publication_rel"
    return [rig.query(f"SELECT oid, xmin::text FROM {each} ORDER BY oid") for each in catalogs]
