"""Names as SQL spells them."""

import re

_BARE = re.compile(r"[a-z_][a-z0-9_]*")


def quote(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def spell(identifier: str) -> str:
    """Quote only where reading the name back needs it."""
    return identifier if _BARE.fullmatch(identifier) else quote(identifier)


def qualified(schema: str, table: str) -> str:
    """The one spelling by which the log and every report know a table."""
    return f"{spell(schema)}.{spell(table)}"
