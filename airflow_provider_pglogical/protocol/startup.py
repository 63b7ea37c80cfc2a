"""Startup parameters: what the client asks of a plugin, and what it accepts as the answer."""

import csv
import ctypes
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.protocol.pglogical import PgLogicalDialect
from airflow_provider_pglogical.protocol.pgoutput import PgOutputDialect

PGOUTPUT, PGLOGICAL = "pgoutput", "pglogical_output"


@dataclass(frozen=True)
class Agreement:
    """The outcome of negotiation. Each manifest keeps it, and decoding obeys it."""

    plugin: str
    parameters: dict[str, str]
    client_encoding: str = "UTF8"
    text_encoding: str = "utf-8"
    binary: bool = False
    local_only: bool = False  # leave out transactions that have an origin
    answer: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what was wanted and not granted, and why

    @property
    def dialect(self) -> Dialect:
        kind = PgOutputDialect if self.plugin == PGOUTPUT else PgLogicalDialect
        # Format 1 left `local_only` unset for pglogical, whose parameters tell.
        by_plugin = self.plugin == PGLOGICAL and "pglogical.forward_origins" not in self.parameters
        return kind(self.text_encoding, self.binary, self.local_only or by_plugin)

    @property
    def streaming(self) -> bool:
        return "streaming" in self.parameters

    @property
    def publications(self) -> list[str]:
        return next(csv.reader([self.parameters.get("publication_names", "")]))

    def publications_new_since(self, earlier: "Agreement | None") -> set[str]:
        return set(self.publications).difference((earlier or self).publications)


def name_list(names: Sequence[str]) -> str:
    return ",".join(map(quote, names))


# Option: (first major version of the server, protocol version that it needs).
PGOUTPUT_OPTIONS = {
    "binary": (14, 1),
    "messages": (14, 1),
    "streaming": (14, 2),
    "two_phase": (15, 3),
    "origin": (16, 1),
}


def pgoutput_parameters(
    major: int, publications: Sequence[str], wanted: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """The parameters for this server, and the wanted options that it is too old for."""
    granted = {key: value for key, value in wanted.items() if major >= PGOUTPUT_OPTIONS[key][0]}
    version = max((PGOUTPUT_OPTIONS[key][1] for key in granted), default=1)
    if "streaming" in granted and major >= 16:
        version, granted["streaming"] = 4, "parallel"  # the only mode in which aborts have an LSN
    required = {"proto_version": str(version), "publication_names": name_list(publications)}
    return required | granted, [key for key in wanted if key not in granted]


def pglogical_parameters(
    version_num: int, encoding: str, sets: Sequence[str], *, binary: bool, local_only: bool
) -> dict[str, str]:
    parameters = {
        "startup_params_format": "1",
        "min_proto_version": "1",
        "max_proto_version": "1",
        "proto_format": "native",
        "expected_encoding": encoding,
        "pg_version_num": str(version_num),
        "pglogical.replication_set_names": name_list(sets),
        "binary.want_internal_basetypes": "f",
        "binary.want_binary_basetypes": "t" if binary else "f",
        "binary.basetypes_major_version": str(version_num // 100),
        "binary.sizeof_int": str(ctypes.sizeof(ctypes.c_int)),
        "binary.sizeof_long": str(ctypes.sizeof(ctypes.c_long)),
        "binary.sizeof_datum": str(ctypes.sizeof(ctypes.c_void_p)),
        "binary.bigendian": "t" if sys.byteorder == "big" else "f",
    }
    return parameters if local_only else parameters | {"pglogical.forward_origins": "all"}


def objection(asked: Mapping[str, str], answer: Mapping[str, str]) -> str | None:
    """Why pglogical's startup message cannot be accepted, if it cannot."""
    low, high = answer.get("min_proto_version", ""), answer.get("max_proto_version", "")
    if not (low.isdecimal() and high.isdecimal() and int(low) <= 1 <= int(high)):
        return f"asked for protocol version 1, was answered {low or '?'} to {high or '?'}"
    required = {
        "proto_format": asked["proto_format"],
        "database_encoding": asked["expected_encoding"],
        "binary.internal_basetypes": "f",
        "no_txinfo": "f",
    }
    if asked["binary.want_binary_basetypes"] == "f":
        required["binary.binary_basetypes"] = "f"
    for key, value in required.items():
        if answer.get(key, value) != value:
            return f"asked for {key}={value}, was answered {answer[key]}"
    return None
