"""`money` in a target whose `lc_monetary` has other decimal places than the source's.

The stored number would be worth another amount there, so such a column is a `numeric`. Connections
pin `lc_monetary=C`, so money is staged and read with two places, whatever the source has.
"""

from airflow_provider_pglogical.postgres.type_shapes import Shape

PINNED_PLACES = 2


def places(shape: Shape | None) -> int | None:
    """Those of money, or of a domain over it. None for any other type."""
    if shape and shape.kind == "domain":
        return places(shape.parts[0])
    return int(shape.words[0]) if shape and shape.kind == "money" else None


def places_within(shape: Shape) -> set[int]:
    own = {int(shape.words[0])} if shape.kind == "money" else set()
    return own.union(*map(places_within, shape.parts))


def as_amount(value: str, source_places: int) -> str:
    """SQL for what a stored number is worth in the source, under any session's `lc_monetary`."""
    factor = f"10::numeric ^ (scale(0::money::numeric) - {source_places})"
    return f"round({value}::money::numeric * {factor}, {source_places})"


def as_logged(amount: str, source_places: int) -> str:
    """The inverse of `as_amount`."""
    return f"({amount} * 10::numeric ^ {source_places - PINNED_PLACES})::money"
