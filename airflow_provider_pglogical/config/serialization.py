"""Dataclasses to JSON and back.

pydantic reads them. They are written here, since the bytes must never change: digests of them are
stored.
"""

import dataclasses
import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TypeVar, cast

from pydantic import GetCoreSchemaHandler, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, core_schema, from_json

from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.protocol.lsn import LSN, Position

T = TypeVar("T")
NEVER_STORED = {"exclude": True}  # metadata for a dataclass field that has a default
_adapter = functools.cache(TypeAdapter[Any])
_PLAIN = frozenset({str, int, bool, float, type(None)})


class Tagged:
    """A dataclass that is told from the others of a union or an abstract base by its `kind`.

    That is a field with a constant value: `kind: str = field(default="apply", init=False)`.
    """

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        def if_own_kind(stored: dict[str, Any]) -> dict[str, Any]:
            cls._class_of(stored)
            return stored

        def as_subclass(stored: dict[str, Any]) -> Any:
            return _adapter(cls._class_of(stored)).validate_python(stored)

        read: CoreSchema
        if inspect.isabstract(cls):  # not a union, as a subclass may be defined later
            read = core_schema.no_info_plain_validator_function(as_subclass)
        else:
            read = core_schema.no_info_before_validator_function(if_own_kind, handler(source))
        # Strict is for `validation.check_types`, where a dict must not pass for a declaration.
        return core_schema.lax_or_strict_schema(read, core_schema.is_instance_schema(cls))

    @classmethod
    def _class_of(cls, stored: dict[str, Any]) -> Any:
        for each in concrete_classes(cls):
            if each.kind == stored["kind"]:
                return each
        raise ValueError(f"no {cls.__name__} is of the kind {stored['kind']!r}")


def concrete_classes(kind: Any) -> list[Any]:
    """An abstract class's nearest descendants that are not abstract. Any other class itself."""
    if not inspect.isabstract(kind):
        return [kind]
    return [each for subclass in kind.__subclasses__() for each in concrete_classes(subclass)]


def stored_as(name: str) -> dict[str, str]:
    """Metadata for a dataclass field whose stored name is not its name in the code."""
    return {"alias": name}


def plain(value: Any) -> Any:
    """Turn a value into what `json` and XCom take."""
    kind: type = type(value)
    return value if kind in _PLAIN else _writer(kind)(value)


@functools.cache
def _writer(kind: type) -> Callable[[Any], Any]:
    if issubclass(kind, LSN | Position):
        return str
    if issubclass(kind, str | int | float):
        return lambda value: value
    if issubclass(kind, datetime):
        return kind.isoformat
    if issubclass(kind, Mapping):
        return lambda value: {key: plain(item) for key, item in value.items()}
    if not dataclasses.is_dataclass(kind):
        return lambda value: list(map(plain, value))
    fields = (each for each in dataclasses.fields(kind) if "exclude" not in each.metadata)
    names = {each.metadata.get("alias", each.name): each.name for each in fields}
    return lambda value: {
        stored: item if type(item := getattr(value, name)) in _PLAIN else plain(item)
        for stored, name in names.items()
    }


def restore(kind: type[T], value: Any) -> T:
    """The inverse of `plain`. Unknown fields are skipped and absent ones take their default."""
    try:
        return cast(T, _adapter(cast(Any, kind)).validate_python(value))
    except ValidationError as error:
        first = error.errors()[0]  # the error's own text would quote the value, which may be secret
        raise ConfigurationError(
            f"A stored {error.title} cannot be read at {'.'.join(map(str, first['loc']))}: "
            f"{first['msg'].rstrip('.')}. Check that Airflow and Spark run one release of the "
            "provider, and none older than that which stored it."
        ) from None


def parse(data: bytes | str) -> Any:
    """JSON as plain data. Manifests repeat their names and paths, so equal ones are one object."""
    return from_json(data, cache_strings=True)


def dumps(value: Any) -> bytes:
    return json.dumps(plain(value), separators=(",", ":")).encode()


def loads(kind: type[T], data: bytes | str) -> T:
    return restore(kind, parse(data))


def digest(value: Any) -> str:
    return hashlib.sha256(dumps(value)).hexdigest()[:20]
