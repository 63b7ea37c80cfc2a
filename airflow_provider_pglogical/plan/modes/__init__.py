"""What a sink keeps of a table: its present rows, each of its changes, or each row's versions.

A mode is a `Mode`, listed here under the name that `Sink.variant` gives it. It says which columns
its tables have, and picks each table's next commit, mostly from those in `commits`. Which rows
that leaves is the business of a fold in `kernel.folds`, which `kernel.from_plan` picks.
"""

from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.plan.modes.changelog import Changelog
from airflow_provider_pglogical.plan.modes.mirror import Mirror
from airflow_provider_pglogical.plan.modes.mode import Mode
from airflow_provider_pglogical.plan.modes.reconciled import History, Metadata, SoftDeletes

_MODES: dict[str, Mode] = {
    "mirror": Mirror(),
    "changelog": Changelog(),
    "metadata": Metadata(),
    "soft": SoftDeletes(),
    "history": History(),
}


def mode_of(owner: Sink | Layout) -> Mode:
    return _MODES[owner.variant if isinstance(owner, Sink) else owner.mode]
