"""The decoder that a plan calls for."""

from dataclasses import replace

from airflow_provider_pglogical.kernel.decoder import Decoder
from airflow_provider_pglogical.kernel.stamping import Stamping, microseconds
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.plan.plan import Action, Plan


def decoder_of(plan: Plan, hash_key: str | None) -> Decoder:
    table_log, layout = plan.table_log, plan.watermark.layout
    if cdc_columns.OPERATION not in layout.attnums:
        return Decoder(table_log.log.store, table_log.definition, layout, hash_key=hash_key)
    return Decoder(
        table_log.log.store,
        _with_every_field(plan),
        replace(layout, key=layout.source_key),
        stamping=Stamping(_fixed_stamps(plan)),
        hash_key=hash_key,
    )


def _fixed_stamps(plan: Plan) -> dict[int, object]:
    mark = plan.watermark
    fixed: dict[int, object] = {cdc_columns.DELETED: False}
    if mark.latest:
        fixed[cdc_columns.SYNCED_AT] = microseconds(mark.latest)
    if plan.action is Action.LOAD:
        assert plan.time
        fixed[cdc_columns.OPERATION], fixed[cdc_columns.TIME] = "snapshot", microseconds(plan.time)
        fixed[cdc_columns.LSN] = int(mark.position.lsn) - 1
    return fixed


def _with_every_field(plan: Plan) -> Definition:
    """The layout's source table, with the columns that it has dropped. It may be gone itself."""
    layout, present = plan.watermark.layout, plan.table_log.definition
    known = [*(logged.definition for logged in plan.span.chunks), present]
    latest = next((each for each in reversed(known) if each.relation == layout.relation), present)
    columns = (
        latest.by_attnum.get(f.attnum)
        or Column(f.attnum, f.name, f.base_oid, "", f.base_oid, -1, currency=f.currency)
        for f in layout.source_fields
    )
    return replace(latest, columns=tuple(columns), key=layout.source_key)
