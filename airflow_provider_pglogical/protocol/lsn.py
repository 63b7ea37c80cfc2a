"""Places in the write-ahead log."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic_core import CoreSchema, core_schema

from airflow_provider_pglogical.errors import ConfigurationError


@functools.cache
def _shared(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Manifests repeat the same places, so equal ones are read as one object."""
    return functools.lru_cache(maxsize=4096)(parse)


class LSN(int):
    """A log sequence number. As a bound, it covers the transactions with `commit_lsn` below it."""

    __slots__ = ()

    @classmethod
    def parse(cls, text: str) -> "LSN":
        halves = re.fullmatch(r"([0-9a-fA-F]{1,8})/([0-9a-fA-F]{1,8})", str(text).strip())
        if not halves:
            raise ConfigurationError(
                f"{text!r} is not an LSN. Write it as PostgreSQL does: two hexadecimal numbers "
                "around a slash, such as 0/16B3748."
            )
        return cls(int(halves[1], 16) << 32 | int(halves[2], 16))

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(_shared(cls.parse))

    def __repr__(self) -> str:
        return f"{self >> 32:X}/{self & 0xFFFFFFFF:X}"


class Position(NamedTuple):
    """An LSN within one unbroken history of the source."""

    epoch: int
    lsn: LSN

    def __str__(self) -> str:
        return f"{self.epoch}:{self.lsn}"

    @classmethod
    def parse(cls, text: str) -> "Position":
        epoch, lsn = text.split(":", 1)
        return cls(int(epoch), LSN.parse(lsn))

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(_shared(cls.parse))

    def at(self, lsn: int) -> "Position":
        return Position(self.epoch, LSN(lsn))
