"""How a database prints `money`, which its `lc_monetary` decides."""

import re
from dataclasses import dataclass
from typing import Self

SAMPLE = 1234567  # an amount that shows how digits are grouped
_PRINTED = re.compile(r"(\D*)(1.*7)(?:(\D+)(0+))?(\D*)", re.ASCII)


@dataclass(frozen=True)
class Currency:
    """A format of money. The defaults are those of `lc_monetary=C`.

    PostgreSQL stores a number of the smallest unit, so `places` also decides what a value is worth.
    """

    places: int = 2
    point: str = "."
    separator: str = ","
    group: int = 3
    positive: tuple[str, ...] = ("$", "")  # what stands before the digits, and after them
    negative: tuple[str, ...] = ("-$", "")

    @classmethod
    def of_samples(cls, positive: str, negative: str) -> Self:
        """The format in which the server has printed `SAMPLE` and its negative."""
        plus, minus = _PRINTED.fullmatch(positive), _PRINTED.fullmatch(negative)
        assert plus
        assert minus
        *_, separator, last_group = re.split("([^0-9]+)", plus[2])
        affixes = (plus[1], plus[5]), (minus[1], minus[5])
        return cls(len(plus[4] or ""), plus[3] or "", separator, len(last_group), *affixes)

    def printed(self, units: int) -> str:
        """As PostgreSQL prints this many of the smallest unit."""
        whole, part = divmod(abs(units), 10**self.places)
        digits = re.sub(rf"\B(?=(\d{{{self.group}}})+$)", lambda _: self.separator, str(whole))
        fraction = f"{self.point}{part:0{self.places}}" if self.places else ""
        return (digits + fraction).join(self.negative if units < 0 else self.positive)

    def units(self, text: str) -> int:
        """The inverse of `printed`."""
        before, after = self.negative
        size = int(re.sub("[^0-9]", "", text) or 0)
        return -size if text.startswith(before) and text.endswith(after) else size
