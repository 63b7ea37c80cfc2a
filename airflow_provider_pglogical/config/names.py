"""Table names in SQL spelling: `public.orders`, `billing."Line Items"`, `tenant_*.orders`."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.protocol.identifiers import qualified, quote, spell

_QUOTED = r'"(?:[^"\x00]|"")+"'
_WORD = r"[\w$\x80-\U0010ffff]+"
_TOKEN = rf"(?:{_QUOTED}|{_WORD})"
_PART = rf"(?![\d$]){_TOKEN}?(?:\*{_TOKEN}?)*"
_QUALIFIED = re.compile(rf"(?:(?=[^.\s])({_PART})\s*\.\s*)?(?=\S)({_PART})", re.ASCII)
_ANY = "\x00"  # an unquoted `*`, as a character that no name has
# They belong to the server, to extensions, and to the PostgreSQL sink.
_INTERNAL_SCHEMAS = re.compile(r"pg_.*|information_schema|pglogical|_timescaledb_.*|_cdc")


@functools.lru_cache(maxsize=1 << 14)
def _read(part: str) -> str:
    return re.sub(rf"{_TOKEN}|\*", lambda token: _read_token(token[0]), part)


def _read_token(token: str) -> str:
    if token.startswith('"'):
        return token[1:-1].replace('""', '"')
    # PostgreSQL folds ASCII letters only.
    return re.sub("[A-Z]", lambda letter: letter[0].lower(), token).replace("*", _ANY)


@functools.cache
def _expression(part: str) -> re.Pattern[str]:
    return re.compile("(.*?)".join(map(re.escape, part.split(_ANY))), re.DOTALL)


class TableName(NamedTuple):
    """A table's schema and name, unquoted. The log and every report know the table by its `str`."""

    schema: str
    table: str

    def __str__(self) -> str:
        return qualified(*self)

    @property
    def sql(self) -> str:
        return f"{quote(self.schema)}.{quote(self.table)}"

    @classmethod
    def parse(cls, text: str) -> "TableName":
        name = _name_of(text) if isinstance(text, str) else TablePattern.parse(text).name
        if name is None:
            raise ConfigurationError(f"Found {text!r} where one table is needed. Name the table.")
        return name


class TablePattern(NamedTuple):
    """A table's name in which each unquoted `*` stands for any characters, or for none."""

    schema: str
    table: str

    def __str__(self) -> str:
        return ".".join("*".join(e and spell(e) for e in part.split(_ANY)) for part in self)

    @classmethod
    def parse(cls, text: str) -> "TablePattern":
        match = _QUALIFIED.fullmatch(text.strip()) if isinstance(text, str) else None
        if not match or (match[2] == "*" and not match[1]):
            raise ConfigurationError(
                f"{text!r} is not a table name. Write it as in SQL, with * for any characters: "
                'public.orders, billing."Line Items", billing.* or tenant_*.orders.'
            )
        return cls(_read(match[1] or "public"), _read(match[2]))

    @property
    def wildcards(self) -> int:
        return (self.schema + self.table).count(_ANY)

    @property
    def name(self) -> TableName | None:
        """The one table that it names, unless it has a wildcard."""
        return None if self.wildcards else TableName(*self)

    @property
    def one_schema(self) -> bool:
        return _ANY not in self.schema

    @property
    def one_table_per_schema(self) -> bool:
        return _ANY not in self.table

    @property
    def whole_schemas(self) -> bool:
        return self.table == _ANY

    def in_schema(self, schema: str) -> "TablePattern":
        return self._replace(schema=schema)

    def matches_schema(self, schema: str) -> bool:
        if self.one_schema:
            return schema == self.schema
        fits = _expression(self.schema).fullmatch(schema)
        return bool(fits) and not _INTERNAL_SCHEMAS.fullmatch(schema)

    def matches(self, name: "TableName | TablePattern") -> bool:
        """It matches another pattern if it matches every table that that one does."""
        return self.matches_schema(name.schema) and self.matches_table(name.table)

    def matches_table(self, table: str) -> bool:
        return bool(_expression(self.table).fullmatch(table))

    def renamed(self, name: TableName, to: "TablePattern") -> TableName:
        """`to`, with what each wildcard stands for in `name` put in for its own, in order."""
        texts = self._wildcard_texts(name)
        return TableName(*(re.sub(_ANY, lambda _: next(texts), part) for part in to))

    def _wildcard_texts(self, name: TableName) -> Iterator[str]:
        for part, text in zip(self, name, strict=True):
            if match := _expression(part).fullmatch(text):
                yield from match.groups()


@functools.lru_cache(maxsize=1 << 16)
def _name_of(text: str) -> TableName | None:
    return TablePattern.parse(text).name
