"""Whether a type in the target holds every value of a type in the source, and prints it alike."""

import re

from airflow_provider_pglogical.postgres.type_shapes import Shape

_ANY_TEXT = ("text", "character varying")
_INTEGERS = ("smallint", "integer", "bigint")
_WITHOUT_LENGTH = {"character": "bpchar", "bit": '"bit"'}  # by themselves, these mean one
_MODIFIER = re.compile(r"\(([^()]*)\)(?=[^\"]*$)")


def is_same(target: Shape, source: Shape) -> bool:
    """Whether a new column may have the target's type, which has the name of the source's."""
    if target.kind != source.kind or len(target.parts) != len(source.parts):
        return False
    ours, theirs = set(source.words), set(target.words)
    by_kind = {"enum": ours <= theirs, "domain": theirs <= ours}
    return by_kind.get(source.kind, target.words == source.words) and all(
        map(is_same, target.parts, source.parts)
    )


def holds(target: Shape, source: Shape) -> bool:
    """Whether a column alters no value. A constraint or a missing label may still refuse one."""
    if target.kind == "domain":
        return holds(target.parts[0], source)
    if source.kind == "domain":
        return holds(target, source.parts[0])
    if target.kind == "base" and target.words[0] in _ANY_TEXT:
        return True
    if target.kind != source.kind:
        return False
    if target.kind == "base":
        return _base_holds(target.words[0], source.words[0])
    if target.kind in ("composite", "money") and target.words != source.words:
        return False  # a composite's text gives its fields by position
    return all(map(holds, target.parts, source.parts))


def _base_holds(target: str, source: str) -> bool:
    if target in _INTEGERS and source in _INTEGERS:
        return _INTEGERS.index(target) >= _INTEGERS.index(source)
    (name, limits), (source_name, source_limits) = _split(target), _split(source)
    if not limits:
        return name == _WITHOUT_LENGTH.get(source_name, source_name) or target == source
    if name == source_name and source_limits and name in ("character varying", "numeric"):
        # Another scale would print other digits.
        return int(limits[0]) >= int(source_limits[0]) and limits[1:] == source_limits[1:]
    return target == source


def _split(name: str) -> tuple[str, list[str]]:
    modifier = _MODIFIER.search(name)
    return _MODIFIER.sub("", name), modifier[1].split(",") if modifier else []
