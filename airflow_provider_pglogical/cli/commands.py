"""One function per command."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from airflow_provider_pglogical import serialization
from airflow_provider_pglogical.cli import durations, text
from airflow_provider_pglogical.cli.terminal import command, working
from airflow_provider_pglogical.errors import ConfigurationError, PglogicalError
from airflow_provider_pglogical.launch import dependencies
from airflow_provider_pglogical.names import TableName
from airflow_provider_pglogical.steps import check as checking
from airflow_provider_pglogical.steps import drop as dropping
from airflow_provider_pglogical.steps import inspect as inspecting
from airflow_provider_pglogical.steps import problems
from airflow_provider_pglogical.steps import status as statuses
from airflow_provider_pglogical.steps import sync as syncing
from airflow_provider_pglogical.steps import verify as verifying
from airflow_provider_pglogical.steps.ranges import parse_edge
from airflow_provider_pglogical.steps.runtime import Runtime, raise_failures
from airflow_provider_pglogical.steps.wording import counted, duration, some, with_file
from airflow_provider_pglogical.validation import require_trimmed


@command
def sync(runtime: Runtime, args: Namespace) -> None:
    with working(f"Syncing {runtime.pipeline.name}"):
        syncing.sync(runtime)


@command
def resnapshot(runtime: Runtime, args: Namespace) -> None:
    with working(f"Taking new bases for {runtime.pipeline.name}"):
        syncing.resnapshot(runtime, args.table or ())


@command
def verify(runtime: Runtime, args: Namespace) -> None:
    with working(f"Verifying {runtime.pipeline.name}"):
        reports = verifying.verify(runtime, args.sink, args.table or ())
    for line in text.differing_keys(reports):
        print(line)
    raise_failures(verifying.findings(reports))


@command
def repair(runtime: Runtime, args: Namespace) -> None:
    with working(f"Repairing {runtime.pipeline.name}"):
        syncing.repair(runtime, args.sink, args.table or (), parse_edge(args.start, "--start"))


@command
def check(runtime: Runtime, args: Namespace) -> None:
    found = checking.check(runtime)
    for problem in found:
        print(f"- {with_file(problem, args.file)}")
    if found:
        raise PglogicalError(
            f"Pipeline {runtime.pipeline.name} has {counted(len(found), 'problem')}, listed above."
        )
    print(f"Pipeline {runtime.pipeline.name} is ready.")


@command
def status(runtime: Runtime, args: Namespace) -> None:
    limit = None if args.max_age is None else durations.parse(args.max_age, "--max-age")
    report, max_age = statuses.status(runtime), runtime.pipeline.max_age if limit is None else limit
    due = None if max_age is None else report.at - max_age
    found = problems.of(report, due)
    if args.json:
        document = serialization.plain(report) | {"problems": serialization.plain(found)}
        print(json.dumps(document, indent=2))
    else:
        print(with_file(text.status(report, found), args.file))
    if limit is not None and (stale := problems.not_fresh(report, report.at - limit)):
        raise PglogicalError(f"Stopped, not loaded, or over {duration(limit)} old: {some(stale)}.")


@command
def inspect(runtime: Runtime, args: Namespace) -> None:
    if (args.slot or args.plugin_json) and (args.start or args.end):
        raise ConfigurationError(
            "--start and --end choose from the log. Leave them out for the slot."
        )
    if args.plugin_json:
        changes = inspecting.in_plugin_json(runtime)
    elif args.slot:
        changes = inspecting.in_slot(runtime)
    else:
        changes = inspecting.in_log(
            runtime, parse_edge(args.start, "--start"), parse_edge(args.end, "--end")
        )
    tables = set(runtime.followed(args.table or ()))
    for change in changes:
        table = str(TableName(*change["relation"])) if "relation" in change else change.get("table")
        if not tables or table in tables:
            as_json = args.json or args.plugin_json
            print(json.dumps(change, default=str) if as_json else text.change(change))


@command
def drop(runtime: Runtime, args: Namespace) -> None:
    creations = dropping.droppable(runtime)
    if not creations:
        print(f"Pipeline {runtime.pipeline.name} has created nothing.")
    elif args.yes:
        dropping.drop(runtime)
    else:
        print("This would delete:", *(f"- {creation}" for creation in creations), sep="\n")
        raise PglogicalError("Nothing was deleted. Run it again with --yes. Sink tables stay.")


def package(args: Namespace) -> None:
    """The one command that takes no pipeline."""
    if "://" in args.folder:
        sys.exit(f"error: {args.folder} is a URI. Name a local folder, and upload its two files.")
    folder = Path(args.folder).expanduser()
    try:
        require_trimmed("FOLDER", args.folder)
        folder.mkdir(parents=True, exist_ok=True)
        print(*dependencies.write_code(folder), sep="\n")
    except ConfigurationError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: Cannot write to {folder}: {error.strerror}. Name a local folder.")
