"""Times, lengths of time, amounts and commands, as people read them."""

import re
import shlex
from datetime import UTC, datetime, timedelta

from rich import filesize


def moment(time: datetime) -> str:
    """A time in a form that the trigger form takes back."""
    return f"{time.astimezone(UTC):%F %T} UTC"


def duration(length: timedelta) -> str:
    """A length of time, rounded down to what matters at its size."""
    minutes, seconds = divmod(max(0, int(length.total_seconds())), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24:,} days"
    if hours:
        return f"{hours} h {minutes} min" if minutes else f"{hours} h"
    return f"{minutes} min" if minutes else f"{seconds} s"


def size(count: int) -> str:
    return filesize.decimal(count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def with_file(text: str, file: str) -> str:
    """The text, with the pipeline's file in the commands that it advises."""
    return re.sub(r"(airflow pglogical \w+) FILE\b", lambda m: f"{m[1]} {shlex.quote(file)}", text)


def some(names: list[str], shown: int = 3) -> str:
    """The first few of a list that may have hundreds."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest
