"""Manifests of format 1, which had every table with its definition in full.

All else that formats 1 and 2 stored is read as it is, with defaults for the fields that it lacks.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.log import indexing
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Manifest
from airflow_provider_pglogical.log.indexing import StoredManifest


def is_format_1(body: Any) -> bool:
    """By its fields, as no checksum tells its number from a 2."""
    return "tables" in body


def manifest(body: Any) -> Manifest:
    """Format 1 told a join by its wording."""
    whole = serialization.restore(Manifest, body)
    for name, entry in whole.tables.items():
        if entry.last_break.reason == "it joined the pipeline":
            whole.tables[name] = replace(entry, last_break=replace(entry.last_break, kind="join"))
    return whole


def changes_only(whole: Manifest) -> tuple[StoredManifest, dict[str, Definition]]:
    """What is worth keeping in memory of such a manifest, and the definitions that this names."""
    changed = {name: entry.definition for name, entry in whole.entries.items() if entry.changes}
    digests = {name: serialization.digest(definition) for name, definition in changed.items()}
    stored = StoredManifest(**indexing.header(whole), changes=indexing.changes_of(whole, digests))
    return stored, {digests[name]: definition for name, definition in changed.items()}


def redefined(whole: Manifest, change: Callable[[Definition], Definition]) -> Manifest:
    """Later formats keep their definitions in files of their own, and change those."""
    tables = {}
    for name, entry in whole.tables.items():
        former = tuple(replace(each, definition=change(each.definition)) for each in entry.former)
        tables[name] = replace(entry, definition=change(entry.definition), former=former)
    return replace(whole, tables=tables)
