"""Errors. Each says what was found, what is needed and what to do, and whether to retry."""

from collections.abc import Iterable


class PglogicalError(Exception):
    """The base of the provider's errors. Its message says what is wrong, and what to do.

    A task that raises it fails without a retry, unless it is a ``TransientError``.
    """


class TransientError(PglogicalError):
    """Trouble that a retry can mend."""


class ConfigurationError(PglogicalError, ValueError):
    """An argument that cannot work."""


class GapError(PglogicalError):
    """The slot no longer continues the log."""

    @property
    def problem(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        return (
            f"{self.problem} The log needs an unbroken history, so capture has stopped. "
            "Run `airflow pglogical resnapshot FILE`, which makes a new slot and copies the tables "
            "that differ from the log."
        )


class ProtocolError(PglogicalError):
    """A message that breaks the output plugin's protocol."""

    def __init__(self, problem: str, kind: bytes, offset: int, lsn: object = None) -> None:
        super().__init__(problem, kind, offset, lsn)
        self.problem, self.kind, self.offset, self.lsn = problem, kind, offset, lsn

    def __str__(self) -> str:
        return (
            f"Protocol error at LSN {self.lsn or 'unknown'}, message {repr(self.kind)[1:]}, "
            f"offset {self.offset}: {self.problem}. Check that the slot uses an unmodified "
            "pgoutput or pglogical_output; `airflow pglogical inspect` shows the changes before it."
        )


def raise_all(problems: Iterable[str], *, transient: bool = False) -> None:
    """Raise one error that lists every problem, if there is any."""
    if text := "\n".join(problems):
        raise TransientError(text) if transient else PglogicalError(text)
