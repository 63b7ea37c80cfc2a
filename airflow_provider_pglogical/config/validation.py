"""Checks of what users declare. Each raises `ConfigurationError` while the DAG is parsed."""

import functools
import os
import re
import typing
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from airflow_provider_pglogical.config.locations import decoded, local_path
from airflow_provider_pglogical.errors import ConfigurationError

# What a value must be, by the type of pydantic's error, or by the class that this names.
_NEEDED = {
    "bool_type": "True or False",
    "int_type": "a whole number",
    "greater_than_equal": "{ge} or more",
    "string_type": "a string",
    "literal_error": "one of {expected}",
    "time_delta_type": "a timedelta",
    "greater_than": "longer than zero",
    "dict_type": "a dict",
    "sequence_str": "a list",
    "Sequence": "a list",
    "Sink": "a sink, such as IcebergSink(...)",
}


def check_types(declaration: Any) -> None:
    """Hold each field of a frozen dataclass to its annotation, and copy its list or dict."""
    for name, adapter in _adapters(declaration.__class__).items():
        value = getattr(declaration, name)
        value = dict(value) if isinstance(value, Mapping) else value
        try:
            adapter.validate_python(value, strict=True)
        except ValidationError as error:
            raise ConfigurationError(_misfit(name, value, error.errors())) from None
        object.__setattr__(declaration, name, tuple(value) if isinstance(value, list) else value)


@functools.cache
def _adapters(kind: Any) -> dict[str, TypeAdapter[Any]]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {field.name: TypeAdapter(hints[field.name]) for field in fields(kind)}


def _misfit(name: str, value: object, errors: list[ErrorDetails]) -> str:
    """Of the first wrong value. A union has an error for each of its members."""
    found, place = errors[0]["input"], errors[0]["loc"]
    if found is not value:
        name = f"{name}[{place[0]!r}]"
        if isinstance(value, Mapping):  # its values may be secrets
            return f"{name} is not a string. Put it in quotes."
    needed = dict.fromkeys(_needed(error) for error in errors if error["input"] is found)
    return f"{name} is {found!r}, but must be {' or '.join(needed)}."


def _needed(error: ErrorDetails) -> str:
    details = error.get("ctx", {})
    if kind := details.get("class") or details.get("class_name"):
        return _NEEDED.get(kind, f"{kind}(...)")
    return _NEEDED.get(error["type"], error["msg"]).format_map(details)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ConfigurationError(otherwise)


def require_type(what: str, value: object, kind: Any, needed: str) -> None:
    require(isinstance(value, kind), f"{what} is {value!r}, but must be {needed}.")


def require_count(what: str, value: int | None, least: int = 1, *, optional: bool = True) -> None:
    require(
        (optional and value is None) or (isinstance(value, int) and value >= least),
        f"{what} is {value!r}, but must be a whole number, {least} or more.",
    )


def require_choice(what: str, value: str, *allowed: str) -> None:
    require(value in allowed, f"{what} is {value!r}, but must be one of {allowed}.")


def require_unique(what: str, values: Iterable[object], fix: str) -> None:
    for value, count in Counter(values).items():
        require(count == 1, f"Found the {what} {value} twice. {fix}")


def require_literal(what: str, text: str) -> None:
    """A string that is not empty, and is not meant as a Jinja template."""
    require(text, f"{what} is {text!r}, but must be a non-empty string.")
    require(
        "{{" not in text and "{%" not in text,
        f"{what} is {text!r}, but a Pipeline is not templated. Compute the value in Python.",
    )


def require_name(what: str, text: str) -> None:
    """A name that PostgreSQL takes for a slot, and that is safe in paths and task ids."""
    require_literal(what, text)
    require(
        re.fullmatch(r"[a-z0-9_]{1,63}", text),
        f"{what} is {text!r}. Use 1 to 63 lower-case letters, digits and underscores.",
    )


def require_trimmed(what: str, text: str) -> None:
    """A path or a URI without the blanks and line breaks that come of pasting it."""
    bare = text.rstrip("/")
    ends_show = all(end.isprintable() and not end.isspace() for end in bare[:1] + bare[-1:])
    require(
        ends_show and not re.search(r"[\x00-\x1f]", text),
        f"{what} is {text!r}, which has a line break, or a blank at one end. Take that out.",
    )


def checked_location(what: str, value: object) -> str:
    """A path, a URI or a catalog's name for a warehouse, with a file URI's escapes decoded."""
    text = str(value)
    require_literal(what, text)
    # Earlier releases took the text as it is, and what they stored there must stay in use.
    if (path := local_path(text)) and os.path.isdir(path):  # noqa: PTH112
        return text
    require_trimmed(what, text)
    try:
        text = decoded(text)
    except UnicodeDecodeError:
        raise ConfigurationError(
            f"{what} is {text!r}, whose escapes are not UTF-8. Write it as a plain path."
        ) from None
    require_trimmed(what, text)
    return text


def checked_uri(what: str, value: object) -> str:
    """A path or a URI of storage, as text without a closing slash."""
    require(
        not re.match(r"\s*(?!file:)\w+://[^/@]*:[^/]+@", str(value)),
        f"{what} holds a password. Put it in an Airflow connection, as storage_conn_id.",
    )
    text = checked_location(what, value)
    require(
        local_path(text) or re.match(r"(s3a?|gs|az|abfss?|hdfs)://[^/]", text),
        f"{what} is {text!r}. Use an absolute path, or an s3://, gs:// or abfss:// URI.",
    )
    return text.rstrip("/")
