"""The decoder that a plan calls for."""

from dataclasses import replace

from airflow_provider_pglogical.decoding.decoder import Decoder
from airflow_provider_pglogical.decoding.stamping import Stamping, microseconds
from airflow_provider_pglogical.planning.plan import Action, Plan
from airflow_provider_pglogical.schema import stamps
from airflow_provider_pglogical.schema.definition import Column, Definition


def decoder_of(plan: Plan, hash_key: str | None) -> Decoder:
    history, layout = plan.history, plan.watermark.layout
    if stamps.OPERATION not in layout.attnums:
        return Decoder(history.log.store, history.definition, layout, hash_key=hash_key)
    return Decoder(
        history.log.store,
        _with_every_field(plan),
        replace(layout, key=layout.source_key),
        stamping=Stamping(_fixed_stamps(plan)),
        hash_key=hash_key,
    )


def _fixed_stamps(plan: Plan) -> dict[int, object]:
    mark = plan.watermark
    fixed: dict[int, object] = {stamps.DELETED: False}
    if mark.latest:
        fixed[stamps.SYNCED_AT] = microseconds(mark.latest)
    if plan.action is Action.LOAD:
        assert plan.time
        fixed[stamps.OPERATION], fixed[stamps.TIME] = "snapshot", microseconds(plan.time)
        fixed[stamps.LSN] = int(mark.position.lsn) - 1
    return fixed


def _with_every_field(plan: Plan) -> Definition:
    """The layout's source table, with the columns that it has dropped. It may be gone itself."""
    layout, present = plan.watermark.layout, plan.history.definition
    known = [*(logged.definition for logged in plan.span.chunks), present]
    latest = next((each for each in reversed(known) if each.relation == layout.relation), present)
    columns = (
        latest.by_attnum.get(f.attnum)
        or Column(f.attnum, f.name, f.base_oid, "", f.base_oid, -1, currency=f.currency)
        for f in layout.source_fields
    )
    return replace(latest, columns=tuple(columns), key=layout.source_key)
