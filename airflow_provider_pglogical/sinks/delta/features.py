"""Delta's table features: those that a table needs, and those that this writer cannot honour."""

import json
from collections.abc import Iterator, Mapping

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.sinks.delta.log import Fields, Snapshot

VECTORS, CHANGE_FEED = "deletionVectors", "changeDataFeed"
_SWITCHES = {  # the property that turns each on
    VECTORS: "delta.enableDeletionVectors",
    CHANGE_FEED: "delta.enableChangeDataFeed",
    "appendOnly": "delta.appendOnly",
    "columnMapping": "delta.columnMapping.mode",
    "rowTracking": "delta.enableRowTracking",
    "inCommitTimestamp": "delta.enableInCommitTimestamps",
    "typeWidening": "delta.enableTypeWidening",
    "v2Checkpoint": "delta.checkpointPolicy",
    "icebergCompatV1": "delta.enableIcebergCompatV1",
    "icebergCompatV2": "delta.enableIcebergCompatV2",
    "UniForm": "delta.universalFormat.enabledFormats",
}
_OFF = ("", "false", "none", "classic")
_COLUMN_RULES = {  # how their keys in a column's metadata begin
    "invariants": "delta.invariants",
    "generatedColumns": "delta.generationExpression",
    "identityColumns": "delta.identity.",
}
_LEGACY = {  # the writer version that implies each
    "appendOnly": 2,
    "invariants": 2,
    "checkConstraints": 3,
    CHANGE_FEED: 4,
    "generatedColumns": 4,
    "columnMapping": 5,
    "identityColumns": 6,
}
_OF_READERS = {VECTORS, "timestampNtz", "vacuumProtocolCheck", "columnMapping", "variantType"}
_HONOURED = {VECTORS, CHANGE_FEED, "appendOnly", "timestampNtz", "vacuumProtocolCheck"}
_HARMLESS_UNTIL_USED = {*_LEGACY, "domainMetadata", "variantType"}
_CHANGE_COLUMNS = ("_change_type", "_commit_version", "_commit_timestamp")
_ASKING = "delta.feature."
_VERSIONS = ("delta.minReaderVersion", "delta.minWriterVersion")  # they follow from the features


def split(declared: Mapping[str, str]) -> tuple[dict[str, str], set[str]]:
    """Of a user's properties, those to store, and the features that the others ask for."""
    usual = {key.lower(): key for key in (*_SWITCHES.values(), *_VERSIONS)}
    properties = {usual.get(key.lower(), key): value for key, value in declared.items()}
    asking = {key for key in properties if key.startswith(_ASKING)}
    stored = {key: value for key, value in properties.items() if key not in (*asking, *_VERSIONS)}
    return stored, {key.removeprefix(_ASKING) for key in asking}


def is_on(table: Snapshot, feature: str) -> bool:
    return table.properties.get(_SWITCHES[feature], "").lower() not in _OFF


def has_vectors(table: Snapshot) -> bool:
    return is_on(table, VECTORS) and VECTORS in _listed(table.get("protocol"))


def require_honoured(table: Snapshot, location: str) -> None:
    """Raise if writing this table takes a feature that we lack."""
    protocol = table.get("protocol")
    lacking = {*_used(table), *(_listed(protocol) - _HARMLESS_UNTIL_USED)} - _HONOURED
    if protocol.get("minWriterVersion", 0) > 7:
        lacking.add(f"of writer version {protocol['minWriterVersion']}")
    if lacking:
        raise PglogicalError(
            f"{location} has the Delta feature {', '.join(sorted(lacking))}, which the pipeline "
            "cannot honour. Take it out of Table(properties=...), or drop it from the table. Or "
            "delete the table's folder, to have it loaded again."
        )
    taken = [each["name"] for each in table.columns if each["name"].lower() in _CHANGE_COLUMNS]
    if taken and is_on(table, CHANGE_FEED):
        raise PglogicalError(
            f"{location} has a column {taken[0]}, a name that Delta's change data feed needs. "
            f"Set {_SWITCHES[CHANGE_FEED]} to false, or exclude that column."
        )


def protocol_for(table: Snapshot, asked: set[str]) -> Fields:
    """The table's protocol, raised no further than its metadata and these features require."""
    protocol = table.get("protocol") or {"minReaderVersion": 1, "minWriterVersion": 2}
    had, needed = _listed(protocol), {*_used(table), *asked}
    if needed <= had:
        return protocol
    if needed <= _LEGACY.keys() and protocol["minWriterVersion"] < 7:
        return protocol | {"minWriterVersion": max(_LEGACY[each] for each in needed)}
    protocol = protocol | {"minWriterVersion": 7, "writerFeatures": sorted(had | needed)}
    if of_readers := sorted((had | needed) & _OF_READERS):
        protocol |= {"minReaderVersion": 3, "readerFeatures": of_readers}
    return protocol


def _listed(protocol: Fields) -> set[str]:
    if (version := protocol.get("minWriterVersion", 0)) >= 7:
        return set(protocol.get("writerFeatures", ()))
    return {feature for feature, since in _LEGACY.items() if since <= version}


def _used(table: Snapshot) -> Iterator[str]:
    yield from (feature for feature in _SWITCHES if is_on(table, feature))
    if any(key.startswith("delta.constraints.") for key in table.properties):
        yield "checkConstraints"
    for column in table.columns:
        for feature, prefix in _COLUMN_RULES.items():
            if any(key.startswith(prefix) for key in column.get("metadata", ())):
                yield feature
        if not column["nullable"]:
            yield "invariants (NOT NULL)"
        if '"timestamp_ntz"' in (kind := json.dumps(column["type"])):
            yield "timestampNtz"
        if '"variant"' in kind:
            yield "variantType"
