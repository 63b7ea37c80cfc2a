"""A command's frame: progress on standard error, and one message for an error."""

import contextlib
import functools
import logging
import os
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.cli.loading import CommandConnections, load_pipeline
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.garbage import seldom_collected
from airflow_provider_pglogical.hooks.binding import bind
from airflow_provider_pglogical.log import snapshot_progress
from airflow_provider_pglogical.threads import in_background
from airflow_provider_pglogical.wording import with_file

_ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM
_console = Console(stderr=True, soft_wrap=True, markup=False, emoji=False, highlight=False)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        _console.print(
            ("warning: " if warning else "") + record.getMessage(),
            style="yellow" if warning else None,
        )


_lines = _Lines()


def command(run: Callable[[BoundPipeline, Namespace], None]) -> Callable[[Namespace], None]:
    @functools.wraps(run)
    @seldom_collected()
    def framed(args: Namespace) -> None:
        ours = logging.getLogger("airflow_provider_pglogical")
        ours.handlers, ours.propagate = [_lines], False
        ours.setLevel(logging.INFO)
        if not args.verbose:
            logging.getLogger("airflow").setLevel(logging.ERROR)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            run(bind(load_pipeline(args.file), CommandConnections()), args)
        except PglogicalError as error:
            if args.verbose:
                raise
            _console.print(f"error: {with_file(str(error), args.file)}", style="red")
            sys.exit(1)
        except KeyboardInterrupt:
            _console.print("Interrupted. The next run goes on from what is in the log.")
            sys.exit(130)
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    return framed


@contextlib.contextmanager
def until_signalled() -> Iterator[threading.Event]:
    """An event that the first signal sets. A second one interrupts the command."""
    stop = threading.Event()

    def handle(handler: Callable[..., object]) -> None:
        for number in _ENDING_SIGNALS:
            signal.signal(number, handler)

    def end() -> None:
        stop.set()
        _console.print("Finishing the work under way. Another signal ends it at once.")

    def on_signal(*_: object) -> None:
        handle(signal.default_int_handler)
        in_background(end)  # this thread may be holding the event's lock, or the console's

    handle(on_signal)
    try:
        yield stop
    finally:
        handle(signal.default_int_handler)


@contextlib.contextmanager
def working(title: str) -> Iterator[None]:
    """On a terminal, a spinner and a clock below the steps' lines, and a bar for a snapshot."""
    if not _console.is_terminal:
        yield
        return
    text = TextColumn("{task.description}", markup=False)
    detail = TextColumn("{task.fields[detail]}", markup=False, table_column=Column(no_wrap=False))
    columns = SpinnerColumn(), text, BarColumn(20), detail, TimeElapsedColumn()
    with Progress(*columns, console=_console, transient=True) as display:
        task = display.add_task(title, total=None, detail="")

        def show(record: logging.LogRecord) -> bool:
            """Progress goes to the bar. Any other line is printed, and ends a bar that is full."""
            nonlocal task
            if isinstance(
                progress := getattr(record, "progress", None), snapshot_progress.Progress
            ):
                display.update(task, completed=progress.bytes, total=progress.total_bytes)
                display.update(task, description=progress.table, detail=progress, refresh=True)
            elif display.finished:
                display.remove_task(task)
                task = display.add_task(title, total=None, detail="")
            return progress is None

        _lines.addFilter(show)
        try:
            yield
        finally:
            _lines.removeFilter(show)
