"""Dataclasses to JSON and back.

No library does this for us, since the bytes must never change: digests of them are stored.
"""

import dataclasses
import functools
import hashlib
import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar

from airflow_provider_pglogical.protocol.lsn import LSN, Position

T = TypeVar("T")
_Reader = Callable[[Any], Any]
# A week of manifests repeats the same names, paths and positions, so equal ones become one object.
_shared = functools.lru_cache(maxsize=4096)
_text = _shared(str)
_FROM_TEXT: dict[Any, _Reader] = {
    str: lambda value: _text(value) if isinstance(value, str) else value,
    LSN: _shared(LSN.parse),
    Position: _shared(Position.parse),
    datetime: datetime.fromisoformat,
}


def stored_as(name: str) -> dict[str, str]:
    """Metadata for a dataclass field whose stored name is not its name in the code."""
    return {"stored_as": name}


def stored_through(convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Metadata for a dataclass field of which only a part is stored."""
    return {"stored_through": convert}


def _stored_value(owner: Any, field: dataclasses.Field[Any]) -> Any:
    value = getattr(owner, field.name)
    return field.metadata["stored_through"](value) if "stored_through" in field.metadata else value


def _stored_name(field: dataclasses.Field[Any]) -> str:
    return str(field.metadata.get("stored_as", field.name))


def plain(value: Any) -> Any:
    """Turn a value into what `json` and XCom take."""
    if isinstance(value, LSN | Position):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {_stored_name(f): plain(_stored_value(value, f)) for f in dataclasses.fields(value)}
    return [plain(item) for item in value]


def restore(kind: type[T], value: Any) -> T:
    """The inverse of `plain`. Unknown fields are skipped and absent ones take their default."""
    return typing.cast(T, _reader(typing.cast(Any, kind))(value))


def dumps(value: Any) -> bytes:
    return json.dumps(plain(value), separators=(",", ":")).encode()


def loads(kind: type[T], data: bytes | str) -> T:
    return restore(kind, json.loads(data))


def digest(value: Any) -> str:
    return hashlib.sha256(dumps(value)).hexdigest()[:20]


@functools.cache
def _reader(kind: Any) -> _Reader:
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind]
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _union_reader([option for option in arguments if option is not types.NoneType])
    if origin in (tuple, list, Sequence):
        read, collect = _reader(arguments[0]), list if origin is list else tuple
        return lambda value: collect(map(read, value))
    if origin in (dict, Mapping):
        read = _reader(arguments[1])
        return lambda value: {_text(key): read(item) for key, item in value.items()}
    if inspect.isabstract(kind):
        return lambda value: _by_kind(concrete_classes(kind), value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        fields = {_stored_name(f): f.name for f in dataclasses.fields(kind) if f.init}
        readers = {key: _reader(hints[name]) for key, name in fields.items()}
        return lambda value: kind(
            **{fields[k]: readers[k](v) for k, v in value.items() if k in fields}
        )
    return lambda value: value


def _union_reader(options: list[Any]) -> _Reader:
    others = [option for option in options if option is not str] or options

    def read(value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, str) and str in options:
            return _text(value)
        if len(others) == 1:
            return _reader(others[0])(value)
        return _by_kind(others, value)

    return read


def _by_kind(options: list[Any], value: Any) -> Any:
    """The dataclasses of a union, or below an abstract one, are told apart by the field `kind`."""
    return _reader({option.kind: option for option in options}[value["kind"]])(value)


def concrete_classes(kind: Any) -> list[Any]:
    """An abstract class's nearest descendants that are not abstract."""
    if not inspect.isabstract(kind):
        return [kind]
    return [each for subclass in kind.__subclasses__() for each in concrete_classes(subclass)]
