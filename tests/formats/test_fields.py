"""The names and the order of stored fields. Order matters, since digests are stored too."""

import dataclasses
import inspect
import typing
from pathlib import Path

import pytest

from airflow_provider_pglogical import DeltaSink, IcebergSink, PostgresSink
from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.log import (
    announcements,
    bases,
    data_files,
    declarations,
    formats,
    indexing,
    member_pages,
    receipts,
    snapshot_failures,
    snapshot_progress,
)
from airflow_provider_pglogical.log.leases import Lease
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.resnapshots import Resnapshot
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.plan.job_specs import Description, Secrets
from airflow_provider_pglogical.plan.ranges import Range
from airflow_provider_pglogical.triggers.conditions import Condition

DOCUMENTS = {
    "identity": formats.Identity,
    "manifest": formats.Manifest,
    "stored_manifest": indexing.StoredManifest,
    "merged_block": indexing.MergedBlock,
    "definitions": indexing.Definitions,
    "base": formats.Base,
    "base_index": bases.BaseIndex,
    "snapshot_plan": snapshot_progress.SnapshotPlan,
    "copied_range": snapshot_progress.CopiedRange,
    "relisted": formats.Relisted,
    "receipt": receipts.Receipt,
    "members": member_pages.Page,
    "announced": announcements.Announced,
    "declaration": declarations.Declaration,
    "attempt": data_files.Attempt,
    "range": Range,
    "lease": Lease,
    "resnapshot": Resnapshot,
    "snapshot_failures": snapshot_failures.SnapshotFailures,
    "job": Description,
    "secrets": Secrets,
    "condition": Condition,
}


def lines(path, kind, seen):
    """A line for each dataclass within a document, under the path where it is first met."""
    if inspect.isabstract(kind):
        ours = (
            each for each in serialization.concrete_classes(kind) if "tests" not in each.__module__
        )
        kind = typing.Union[*ours]
    for argument in typing.get_args(kind):
        yield from lines(path, argument, seen)
    if dataclasses.is_dataclass(kind) and kind not in seen:
        seen.add(kind)
        path += f"[{kind.kind}]" if isinstance(getattr(kind, "kind", None), str) else ""
        names = {f.name: f.metadata.get("alias", f.name) for f in dataclasses.fields(kind)}
        yield f"{path}: {' '.join(names.values())}"
        hints = typing.get_type_hints(kind)
        for name, stored in names.items():
            yield from lines(f"{path}.{stored}", hints[name], seen)


def stored_fields():
    seen = set()
    return sorted(line for name, kind in DOCUMENTS.items() for line in lines(name, kind, seen))


def test_stored_fields_are_as_pinned():
    assert stored_fields() == Path(__file__).with_name("fields.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("sink", "digest"),
    [
        (IcebergSink(warehouse="/lake"), "37ae871cf6088b6dd38f"),
        (DeltaSink(warehouse="/lake"), "bb143677283ccd272886"),
        (PostgresSink(conn_id="target", mode="changelog"), "809ebef35ee163f01107"),
    ],
)
def test_a_receipt_of_release_1_still_speaks_for_its_sink(tmp_path, sink, digest):
    assert receipts.read(Log(Store(str(tmp_path))), sink).destination == digest
