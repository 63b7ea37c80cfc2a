"""Read a Delta table's watermark from the files of its log, without Spark."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.sinks.delta import history
from airflow_provider_pglogical.sinks.lake.watermarks import STATE, unstamp
from airflow_provider_pglogical.threads import side_by_side

_COMMIT = re.compile(r"\d{20}\.json")
_READS_AT_ONCE = 8


def watermarks(
    warehouse: str, options: dict[str, Any], targets: Collection[str]
) -> dict[str, Watermark | None]:
    """As `Sink.read_watermarks`. `options` are obstore's."""

    def read(target: str) -> dict[str, Watermark | None]:
        log = Store("/".join([warehouse, *TableName.parse(target), "_delta_log"]), options)
        if not (names := log.list()):
            return {target: None}
        commits = sorted(filter(_COMMIT.fullmatch, names), reverse=True)
        return next(({target: mark} for mark in _marks(log, commits, target)), {})

    found = side_by_side(read, targets, _READS_AT_ONCE)
    return {target: mark for each in found for target, mark in each.items()}


def _marks(log: Store, commits: list[str], target: str) -> Iterator[Watermark | None]:
    """What each commit says of the watermark, if anything. One that replaces the rows ends it."""
    for name in commits:
        lines = (log.get(name) or b"").splitlines()
        actions = {kind: each for line in lines for kind, each in json.loads(line).items()}
        info = actions.get("commitInfo", {})
        properties = actions.get("metaData", {}).get("configuration", {})
        if (note := info.get("userMetadata") or "").startswith(history.PREFIX):
            yield unstamp(note.removeprefix(history.PREFIX), target)
        elif history.replaces(info.get("operation"), info.get("operationParameters")):
            yield None
        elif properties.get(history.VERSION) == str(int(name[:20]) - 1):
            yield unstamp(properties[STATE], target)
