"""What a sink keeps of a table: its present rows, each of its changes, or each row's versions."""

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
