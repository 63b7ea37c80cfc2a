"""The narrowest type that holds the values of two columns, each exactly."""

import re
from dataclasses import replace

from airflow_provider_pglogical.log.layout import Field
from airflow_provider_pglogical.postgres.type_shapes import Shape

_LAKE_INTEGERS = {"int": (10, 0), "bigint": (19, 0)}  # each with its precision and scale
_INTEGERS = {"smallint": 5, "integer": 10, "bigint": 19}
_IN_A_DOUBLE = {"smallint", "integer", "real", "double precision"}
_MODIFIER = re.compile(r"\(([-\d,]+)\)")


def common(ours: Field, theirs: Field, *, typed: bool) -> Field | None:
    """`ours`, with a type that holds both. None if there is none."""
    if (ours.type, ours.shape) == (theirs.type, theirs.shape):
        return ours
    for text, other in ((ours, theirs), (theirs, ours)):
        if _takes_any(text, typed=typed) and not other.type.startswith(("array", "binary")):
            return replace(text, attnum=ours.attnum)
    if typed:
        kind = _in_lake(ours.type, theirs.type)
    else:
        kind = _in_postgres(_built_in(ours), _built_in(theirs))
    if kind is None or kind.startswith("money"):
        return None
    return replace(theirs if kind == theirs.type else ours, attnum=ours.attnum, type=kind, shape="")


def _takes_any(field: Field, *, typed: bool) -> bool:
    """Whether it is text by the user's choice, which other pipelines may not have made yet."""
    return field.hashed or (typed and field.type == "string" and not field.natural)


def _in_lake(one: str, other: str) -> str | None:
    if one == other:
        return one
    if one.startswith("array<") and other.startswith("array<"):
        element = _in_lake(one[6:-1], other[6:-1])
        return element and f"array<{element}>"
    if {one, other} <= _LAKE_INTEGERS.keys():
        return "bigint"
    if {one, other} <= {"int", "float", "double"}:
        return "double"
    first, second = (_LAKE_INTEGERS.get(kind) or _limits(kind, "decimal") for kind in (one, other))
    if not (first and second):
        return None
    whole, scale = max(first[0] - first[1], second[0] - second[1]), max(first[1], second[1])
    return f"decimal({whole + scale},{scale})" if whole + scale <= 38 else None


def _in_postgres(one: str, other: str) -> str | None:
    """Each value must also print as it did, so numbers of two scales need a bare numeric."""
    names = {_MODIFIER.sub("", kind) for kind in (one, other)}
    if one == other:
        return one
    if one.endswith("[]") and other.endswith("[]") and "real[]" not in names:
        element = _in_postgres(one[:-2], other[:-2])
        return element and f"{element}[]"
    if names <= _INTEGERS.keys():
        return max(names, key=_INTEGERS.__getitem__)
    if names <= _IN_A_DOUBLE:
        return "double precision"
    if names <= {*_INTEGERS, "numeric"}:
        first, second = (
            (_INTEGERS[kind], 0) if kind in _INTEGERS else _limits(kind, "numeric")
            for kind in (one, other)
        )
        if first and second and first[1] == second[1]:
            return f"numeric({max(first[0], second[0])},{first[1]})"
        return "numeric"
    if names == {"text", "character varying"}:
        return "text"
    name = names.pop()
    if names or not name.startswith(("character varying", "bit varying", "time")):
        return None
    return max(one, other, key=lambda kind: _limits(kind) or (float("inf"),))


def _limits(kind: str, name: str = "") -> tuple[int, ...] | None:
    """The numbers in a type's modifier, if its name begins like this."""
    found = _MODIFIER.search(kind) if kind.startswith(name) else None
    return tuple(map(int, found[1].split(","))) if found else None


def _built_in(field: Field) -> str:
    """Each tenant has its own copy of a user-defined type, so those meet as their parts."""

    def name(shape: Shape) -> str:
        match shape.kind:
            case "base":
                return shape.words[0]
            case "domain":
                return name(shape.parts[0])
            case "array":
                return f"{name(shape.parts[0])}[]"
        return "money" if shape.kind == "money" else "text"

    return name(Shape.parse(field.shape)) if field.shape and field.type != "text" else field.type
