"""A file of values, which keeps them out of a shell's history and of the list of processes."""

import csv
import sys
from collections.abc import Collection
from pathlib import Path

from airflow_provider_pglogical.errors import ConfigurationError


def read(path: str, headers: Collection[str]) -> list[str]:
    """CSV, or standard input for `-`. It has one column, or one of `headers` in its first row."""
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
    filled, names = [each for each in rows if any(each[1])], {each.lower() for each in headers}
    if filled and len(named := [n for n, e in enumerate(filled[0][1]) if e.lower() in names]) == 1:
        width, column = len(filled[0][1]), named[0]
        filled = [(line, row[column : column + 1] + row[width:]) for line, row in filled[1:]]
    values = []
    for line, row in filled:
        if len(cells := list(filter(None, row))) > 1 or any("\t" in cell for cell in cells):
            raise ConfigurationError(
                f"Line {line} of {path} has several values. Give each a line, and put one that "
                "has a comma in double quotes."
            )
        if cells and cells[0].lower() in names:
            raise ConfigurationError(
                f"Line {line} of {path} has the column's name, so the lines above it may be a "
                "title. Remove those, or give that name with --value."
            )
        values += cells
    return values
