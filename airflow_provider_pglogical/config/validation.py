"""Checks of what users declare. Each raises `ConfigurationError` while the DAG is parsed."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_pglogical.config.locations import decoded, local_path
from airflow_provider_pglogical.errors import ConfigurationError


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


def require_flags(declaration: object, *fields: str) -> None:
    """Text such as "false" would count as true."""
    for name in fields:
        require_type(name, getattr(declaration, name), bool, "True or False")


def require_no_false_text(declaration: object, *fields: str) -> None:
    """For flags that have always taken any value, and so must go on taking 1 or "yes"."""
    for name in fields:
        value = getattr(declaration, name)
        require(
            not (isinstance(value, str) and value.strip().lower() in ("false", "no", "off", "0")),
            f"{name} is the text {value!r}, which would count as true. Give True or False.",
        )


def require_choice(what: str, value: str, *allowed: str) -> None:
    require(value in allowed, f"{what} is {value!r}, but must be one of {allowed}.")


def require_unique(what: str, values: Sequence[object], fix: str) -> None:
    for value in values:
        require(values.count(value) == 1, f"Found the {what} {value} twice. {fix}")


def require_literal(what: str, text: str) -> None:
    """A string that is not empty, and is not meant as a Jinja template."""
    require(isinstance(text, str) and text, f"{what} is {text!r}, but must be a non-empty string.")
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


def require_text_maps(declaration: object, *fields: str) -> None:
    for name in fields:
        require_type(name, mapping := getattr(declaration, name), Mapping, "a dict")
        for key, value in mapping.items():
            require(isinstance(value, str), f"{name}[{key!r}] is not a string. Put it in quotes.")


def freeze_lists(declaration: object, *fields: str) -> None:
    """Turn these fields of a frozen dataclass into tuples. A lone string is not a list."""
    for name in fields:
        value = getattr(declaration, name)
        require_type(name, value, list | tuple, "a list")
        object.__setattr__(declaration, name, tuple(value))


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
