"""Reports as text."""

from collections.abc import Iterator, Mapping, Sequence

from airflow_provider_pglogical import status_text
from airflow_provider_pglogical.plan.job_specs import VerifyReport
from airflow_provider_pglogical.protocol.identifiers import spell
from airflow_provider_pglogical.steps.inspect import UNCHANGED, Change
from airflow_provider_pglogical.steps.status import Status, TableStatus
from airflow_provider_pglogical.ui.problems import Problem
from airflow_provider_pglogical.wording import counted, duration, moment, size


def status(report: Status, problems: Sequence[Problem]) -> str:
    blocks = [_headline(report, problems), *map(_problem, problems), _columns(_facts(report))]
    if report.tables:
        header = ("SINK", "TABLE", "AGE", "COMPLETE UP TO", "WATERMARK", "STATE", "")
        blocks.append(_columns([header, *(_row(report, table) for table in report.tables)]))
    return "\n\n".join(blocks)


def _headline(report: Status, problems: Sequence[Problem]) -> str:
    sentences = [f"{problems[0].verdict}."] if problems else []
    if report.complete_at:
        sentences.append(f"The oldest data is {duration(report.at - report.complete_at)} old.")
    return f"{report.pipeline}: {' '.join(sentences)}"


def _problem(problem: Problem) -> str:
    lines = [f"- {problem.title}.", problem.cause, f"What to do: {problem.action}"]
    return "\n  ".join(filter(None, lines))


def _facts(report: Status) -> list[tuple[str, str]]:
    slot, log = report.slot, report.log
    facts = [("slot", f"{slot.name} is {slot.state}")]
    if slot.state == "ok":
        facts = [
            ("slot", f"{slot.name} at {slot.confirmed_lsn}"),
            ("lag", size(slot.lag_bytes or 0)),
            ("retained WAL", status_text.retained(slot)),
            ("headroom", status_text.headroom(slot)),
        ]
    if log is None:
        return [*facts, ("log", "not started")]
    oldest = f"{log.oldest.lsn} of {moment(log.oldest_at)}"
    return [
        *facts,
        ("last capture", f"{moment(log.captured_at)}, {duration(report.at - log.captured_at)} ago"),
        ("log head", f"{log.head.lsn} in epoch {log.head.epoch}"),
        ("oldest kept", f"{oldest}, {counted(log.segments, 'segment')}"),
        ("held by", log.held_by),
        *(("snapshot", f"{each.table}: {each}") for each in report.snapshots),
    ]


def _row(report: Status, table: TableStatus) -> tuple[str, ...]:
    progress = status_text.progress(table.watermark, table.complete_at, report.at)
    # The cause of a stop is among the problems already.
    detail = "" if table.state == "stopped" else table.detail or ""
    return table.sink, table.table, *(cell or "-" for cell in progress), table.state, detail


def differing_keys(reports: Mapping[str, VerifyReport]) -> Iterator[str]:
    """A line for each way in which a table differs, with the first keys that do."""
    for sink, report in reports.items():
        for name, comparison in report.tables.items():
            for kind, keys in comparison.kinds.items():
                more = ", ..." if keys.count > len(keys.examples) else ""
                yield f"{name} in {sink}, {kind}: {', '.join(keys.examples)}{more}"


def change(event: Change) -> str:
    words = [event["commit_lsn"], event["commit_time"] or "-", f"xid={event['xid']}"]
    words += [] if event["origin"] is None else [f"origin={event['origin']!r}"]
    words += [event["operation"].upper(), *filter(None, [event.get("table")])]
    words += [f"{key}={event[key]!r}" for key in ("prefix", "content") if key in event]
    for side in filter(event.__contains__, ("old", "new")):
        values = (f"{spell(name)}={_value(value)}" for name, value in event[side].items())
        words.append(f"{side}({', '.join(values)})")
    return " ".join(words)


def _value(value: object) -> str:
    return "NULL" if value is None else "<unchanged>" if value == UNCHANGED else repr(value)


def _columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
