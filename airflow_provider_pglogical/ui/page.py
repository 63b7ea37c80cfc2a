"""The status page's HTML. It loads nothing from another host."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import zip_longest
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from airflow_provider_pglogical import status_text, wording
from airflow_provider_pglogical.steps.status import Status, TableStatus, Window
from airflow_provider_pglogical.ui import problems, verdict
from airflow_provider_pglogical.ui.facts import Facts

_FAILURES_SHOWN_FOR = timedelta(days=1)
_LIVE_FOR = timedelta(seconds=20)
_STATES = ("stopped", "late", "loading", "fresh", "dropped")  # in the order of their rows


@jinja2.pass_context
def _with_code(context: jinja2.runtime.Context, text: str) -> Markup:
    """Text as HTML, in which backticks mark code, except within a quoted name."""
    parts = re.split(r'("[^"]*")|`([^`]+)`', text)  # text, a name, code, and so on
    html = Markup()
    for plain, name, code in zip_longest(parts[::3], parts[1::3], parts[2::3]):
        html += plain + (name or "")
        if code:
            html += Markup("<code>{}</code>").format(wording.with_file(code, context["file"]))
    return html


def _breakable(name: str) -> Markup:
    """A name as HTML that wraps between its words."""
    return Markup("<wbr>").join(re.split(r"(?<=[._])", name))


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    moment=wording.moment,
    duration=wording.duration,
    retained=status_text.retained,
    headroom=status_text.headroom,
    counted=wording.counted,
    number="{:,}".format,
    with_code=_with_code,
    breakable=_breakable,
)


class Row(NamedTuple):
    """A table in a sink, with its state as of now."""

    table: TableStatus
    state: str
    progress: status_text.Progress


class Bar(NamedTuple):
    """A window in the chart, in percent of the chart's size."""

    window: Window
    left: float
    height: float


@dataclass(frozen=True)
class Section:
    """One pipeline's part of the page."""

    status: Status
    rule: str  # by which a table is late
    rows: list[Row]
    bars: list[Bar]


def render(facts: Facts, now: datetime, nonce: str) -> str:
    if not facts.task_ids:
        text = "It has no ReplicationTaskGroup, and no operator of the pglogical provider."
        return _message("This DAG replicates nothing", text, nonce)
    judged = verdict.judge(facts, now)
    shown = [item.task for item in judged.items]
    return _templates.get_template("status.html").render(
        nonce=nonce,
        now=now,
        file=facts.file,
        shared=facts.shared,
        replicators=facts.replicators,
        verdict=judged,
        oldest=max(
            ((_as_of(facts, e, now) - at, at) for e in facts.statuses if (at := e.complete_at)),
            default=None,
        ),
        continuous=facts.continuous,
        sections=[_section(facts, status, now) for status in facts.statuses],
        failures=[
            each
            for each in facts.failures
            if each not in shown and now - each.at < _FAILURES_SHOWN_FOR
        ],
    )


def render_refusal(status_code: int, nonce: str) -> str:
    if status_code == 401:
        return _message("You are not logged in", "Reload Airflow, and log in.", nonce)
    text = "Ask an administrator for the right to read this DAG's XComs and task instances."
    return _message("You may not see this DAG's replication", text, nonce)


def _message(title: str, text: str, nonce: str) -> str:
    return _templates.get_template("message.html").render(title=title, text=text, nonce=nonce)


def _as_of(facts: Facts, status: Status, now: datetime) -> datetime:
    """The time at which ages are measured.

    Between two reports of a continuous run its tables move on, and so their age stays as it was.
    """
    return status.at if facts.continuous and now - status.at < _LIVE_FOR else now


def _section(facts: Facts, status: Status, now: datetime) -> Section:
    due, rule = verdict.deadline(facts, status, now)
    rows = [
        Row(
            each,
            _state(each, status, due),
            status_text.progress(each.watermark, each.complete_at, _as_of(facts, status, now)),
        )
        for each in status.tables
    ]
    rows.sort(key=lambda row: (_STATES.index(row.state), row.table.table, row.table.sink))
    windows = facts.windows.get(status.pipeline, []) if status.log else []
    return Section(status, rule, rows, _bars(windows, now))


def _state(table: TableStatus, status: Status, due: datetime) -> str:
    if table.state in ("stopped", "dropped"):
        return table.state
    if status.slot.state != "ok":
        return "stopped"
    return "loading" if table.loading else "late" if problems.is_late(table, due) else "fresh"


def _bars(windows: list[Window], now: datetime) -> list[Bar]:
    """The chart of windows. It ends at the present, so that missing captures show as a blank."""
    if not windows:
        return []
    first, most = windows[0].captured_at, max(window.changes for window in windows) or 1
    length = max(now - first, timedelta(seconds=1))
    return [
        Bar(each, min(100, 100 * (each.captured_at - first) / length), 100 * each.changes / most)
        for each in windows
    ]
