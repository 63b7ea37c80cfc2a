"""Names and values, as text in Spark SQL."""

import re


def quoted(*names: str) -> str:
    return ".".join("`" + name.replace("`", "``") + "`" for name in names)


def literal(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def condition(error: Exception) -> str | None:
    """The name of a Spark error, such as PATH_NOT_FOUND. Spark 3 and 4 have no getter in common."""
    return match[1] if (match := re.match(r"\[([\w.]+)\]", str(error))) else None
