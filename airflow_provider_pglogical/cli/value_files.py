"""A file of values, which keeps them out of a shell's history and of the list of processes."""

import csv
import sys
from collections.abc import Collection
from pathlib import Path

from airflow_provider_pglogical.errors import ConfigurationError


def read(path: str, headers: Collection[str]) -> list[str]:
    """CSV with one column, or standard input for `-`. Its first row may be one of `headers`."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        text = data.decode("utf-8-sig")
        lines = csv.reader(text.splitlines(keepends=True), skipinitialspace=True, strict=True)
        rows = [(lines.line_num, [cell.strip() for cell in row]) for row in lines]
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigurationError(f"{path} is not in UTF-8. Save it so.") from None
    except csv.Error as error:
        raise ConfigurationError(f"Line {lines.line_num} of {path} is no CSV: {error}.") from None
    values = []
    for line, row in rows:
        if len(cells := list(filter(None, row))) > 1 or any("\t" in cell for cell in cells):
            raise ConfigurationError(
                f"Line {line} of {path} has several values. Give each a line, and put one that "
                "has a comma in double quotes."
            )
        values += cells
    has_header = values and values[0].lower() in {each.lower() for each in headers}
    return values[1:] if has_header else values
