"""One function per command."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.cli import durations, text, value_files
from airflow_provider_pglogical.cli.terminal import command, until_signalled, working
from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.edges import parse_edge
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.validation import require, require_trimmed
from airflow_provider_pglogical.errors import ConfigurationError, PglogicalError
from airflow_provider_pglogical.log import erasures
from airflow_provider_pglogical.plan.failures import raise_failures
from airflow_provider_pglogical.spark.launchers import dependencies
from airflow_provider_pglogical.steps import check as checking
from airflow_provider_pglogical.steps import drop as dropping
from airflow_provider_pglogical.steps import inspect as inspecting
from airflow_provider_pglogical.steps import status as statuses
from airflow_provider_pglogical.steps import sync as syncing
from airflow_provider_pglogical.steps import verify as verifying
from airflow_provider_pglogical.steps.sync_continuously import sync_continuously
from airflow_provider_pglogical.ui import problems
from airflow_provider_pglogical.wording import counted, duration, some, with_file


@command
def sync(bound: BoundPipeline, args: Namespace) -> None:
    with working(f"Syncing {bound.pipeline.name}"):
        if args.continuous:
            with until_signalled() as stop:
                sync_continuously(bound, stop)
        else:
            syncing.sync(bound)


@command
def resnapshot(bound: BoundPipeline, args: Namespace) -> None:
    with working(f"Taking new bases for {bound.pipeline.name}"):
        syncing.resnapshot(bound, args.table or ())


@command
def verify(bound: BoundPipeline, args: Namespace) -> None:
    with working(f"Verifying {bound.pipeline.name}"):
        reports = verifying.verify(bound, args.sink, args.table or ())
    for line in text.differing_keys(reports):
        print(line)
    raise_failures(verifying.findings(reports))


@command
def repair(bound: BoundPipeline, args: Namespace) -> None:
    with working(f"Repairing {bound.pipeline.name}"):
        syncing.repair(bound, args.sink, args.table or (), parse_edge(args.start, "--start"))


@command
def check(bound: BoundPipeline, args: Namespace) -> None:
    found = checking.check(bound)
    for problem in found:
        print(f"- {with_file(problem, args.file)}")
    if found:
        raise PglogicalError(
            f"Pipeline {bound.pipeline.name} has {counted(len(found), 'problem')}, listed above."
        )
    print(f"Pipeline {bound.pipeline.name} is ready.")


@command
def status(bound: BoundPipeline, args: Namespace) -> None:
    limit = None if args.max_age is None else durations.parse(args.max_age, "--max-age")
    report, max_age = statuses.status(bound), bound.pipeline.max_age if limit is None else limit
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
def inspect(bound: BoundPipeline, args: Namespace) -> None:
    if (args.slot or args.plugin_json) and (args.start or args.end):
        raise ConfigurationError(
            "--start and --end choose from the log. Leave them out for the slot."
        )
    if args.plugin_json:
        changes = inspecting.in_plugin_json(bound)
    elif args.slot:
        changes = inspecting.in_slot(bound)
    else:
        changes = inspecting.in_log(
            bound, parse_edge(args.start, "--start"), parse_edge(args.end, "--end")
        )
    tables = set(bound.followed(args.table or ()))
    for change in changes:
        table = str(TableName(*change["relation"])) if "relation" in change else change.get("table")
        if not tables or table in tables:
            as_json = args.json or args.plugin_json
            print(json.dumps(change, default=str) if as_json else text.change(change))


@command
def erase(bound: BoundPipeline, args: Namespace) -> None:
    from airflow_provider_pglogical.steps import erase as erasing  # which loads the kernel
    from airflow_provider_pglogical.steps.erasure import receipt

    tables, names = args.table, args.column * (len(args.table) if len(args.column) == 1 else 1)
    require(
        len(names) == len(tables) == len(set(tables)),
        "Name each table once, and give one --column for all of them or one for each.",
    )
    listed = (value_files.read(path, names) for path in args.values_from or ())
    values = [*(args.value or ()), *(value for each in listed for value in each)]
    with working(f"Searching {bound.pipeline.name}"):
        columns = dict(zip(tables, names, strict=True))
        done = erasing.erase(bound, columns, values, dry_run=not args.yes)
    print(receipt.text(done))
    if done.number is None:
        raise PglogicalError("Nothing was erased. Run it again with --yes.")
    print(f"This receipt is kept at {bound.log.store.uri}/{erasures.receipt_path(done.number)}")


@command
def drop(bound: BoundPipeline, args: Namespace) -> None:
    creations = dropping.droppable(bound)
    if not creations:
        print(f"Pipeline {bound.pipeline.name} has created nothing.")
    elif args.yes:
        dropping.drop(bound)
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
