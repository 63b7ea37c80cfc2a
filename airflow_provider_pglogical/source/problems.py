"""Problems of single tables, and how `check` says those that many tables have only once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

FEW = 3  # up to this many tables are told of one by one


class Statement(NamedTuple):
    """SQL, in the middle of which a list of objects may stand."""

    before: str
    objects: tuple[str, ...] = ()
    after: str = ""


class Problem(NamedTuple):
    """What is wrong with one table, and what to do."""

    text: str
    plural: str = ""  # the same of many tables, for `statements` to follow
    statements: tuple[Statement, ...] = ()


def shared(subject: object, state: str, *statements: Statement) -> Problem:
    """The problem of a table that is in some `state`, which `statements` would mend."""
    text = f"{subject} is {state} {script(statements)}".strip()
    return Problem(text, f"They are {state}", statements)


def script(statements: Iterable[Statement]) -> str:
    """Statements that differ only in their objects become one."""
    lists: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for before, objects, after in statements:
        lists[before, after].update(dict.fromkeys(objects))
    return " ".join(f"{start}{', '.join(names)}{end};" for (start, end), names in lists.items())


def joined(problems: Iterable[Problem | None]) -> Problem | None:
    """One for those of a table's leaves."""
    if len(distinct := list(dict.fromkeys(filter(None, problems)))) <= 1:
        return next(iter(distinct), None)
    statements = tuple(each for problem in distinct for each in problem.statements)
    if (plural := distinct[0].plural) and all(each.plural == plural for each in distinct):
        text = f"This concerns {len(distinct):,} of its partitions. {plural} {script(statements)}"
        return Problem(text.strip(), plural, statements)
    return Problem(" ".join(each.text for each in distinct))


def abridged(names: Sequence[str]) -> str:
    """The first few of a list that the SQL beside it has in full."""
    rest = f" and {len(names) - FEW:,} more" if len(names) > FEW else ""
    return ", ".join(names[:FEW]) + rest


def summarised(problems: Iterable[tuple[str, Problem]]) -> list[str]:
    """A line for each problem that many tables have, and one for each table with any other."""
    alike: dict[str, dict[str, Problem]] = defaultdict(dict)
    for table, problem in problems:
        alike[problem.plural or problem.text][table] = problem
    lines, own = [], defaultdict(list)
    for text, tables in alike.items():
        if len(tables) <= FEW:
            for table, problem in tables.items():
                own[table].append(problem.text)
        elif sql := script(each for problem in tables.values() for each in problem.statements):
            lines.append(f"{abridged(list(tables))}: {text} {sql}")
        else:
            lines.append(f"{', '.join(tables)}: {text}")
    return lines + [f"{table}: {' '.join(texts)}" for table, texts in own.items()]
