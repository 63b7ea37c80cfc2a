"""Compare sinks with the source. Nothing here uses the product."""

import json
import re
from collections import Counter
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
from psycopg import sql

TABLES = """
    SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND NOT relispartition
      AND nspname !~ '^(pg_|pglogical$|information_schema$)' ORDER BY 1, 2
"""
_COLUMNS = """
    SELECT attname FROM pg_attribute
    WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
    ORDER BY attnum
"""
# Unlike a cast, format() prints as the type's own output function does.
_TEXT = "CASE WHEN num_nulls({0}) = 0 THEN format('%s', {0}) END"
_ELEMENTS = """CASE WHEN array_ndims({0}) > 1 OR array_lower({0}, 1) <> 1 THEN 'null'
    WHEN {0} IS NOT NULL THEN to_json({0}::text::text[])::text END"""


def columns(connection, table):
    name = sql.Identifier(*table).as_string()
    return [row[0] for row in connection.execute(_COLUMNS, [name])]


def text_rows(connection, table, names, where="true"):
    return Counter(_select(connection, table, [_text(name) for name in names], where))


def assert_postgres_equal(source, target, table, there=None, names=None, where="true"):
    names = names or columns(source, table)
    assert sorted(columns(target, there or table)) == sorted(names), table
    _assert_same(
        text_rows(target, there or table, names), text_rows(source, table, names, where), table
    )


def assert_lake_equal(source, rows, table, names=None, where="true"):
    """Each value is in its column, exactly; or its text is rescued, and the column has one near it."""
    names = names or columns(source, table)
    *stored, last = rows.column_names
    assert (len(stored), last) == (len(names), "_cdc_rescued"), (table, stored)
    assert all(column in _spellings(name) for column, name in zip(stored, names, strict=True)), (
        table,
        stored,
    )
    kinds = rows.schema.types[:-1]
    selected = [_text(name) for name in names]
    selected += [
        _elements(n) if _is_list(k) else sql.NULL for n, k in zip(names, kinds, strict=True)
    ]
    want = Counter(
        tuple(
            _expected(*cell)
            for cell in zip(kinds, row[: len(names)], row[len(names) :], strict=True)
        )
        for row in _select(source, table, selected, where)
    )
    got = Counter()
    for row in rows.to_pylist():
        rescued = dict(row.pop("_cdc_rescued") or ())
        for name, text in rescued.items():
            _assert_near(row[name], text)
        got[tuple(("rescued", rescued[n]) if n in rescued else _plain(row[n]) for n in stored)] += 1
    _assert_same(got, want, table)


def _assert_near(value, text):
    assert (value is None) == (text == "NaN"), (value, text)
    if isinstance(value, date):
        early = text.startswith("-") or text.endswith("BC")
        assert value.isoformat()[:10] == ("0001-01-01" if early else "9999-12-31"), (value, text)


def _spellings(name):
    """A lake gives a reserved name an underscore, and Delta escapes some characters."""
    name += "_" if name in ("_file", "_pos", "_partition") else ""
    return name, re.sub(r"[ ,;{}()\n\t=]", lambda char: f"_x{ord(char[0]):02X}", name)


def _assert_same(got, want, table):
    lacks, extra = list(want - got), list(got - want)
    assert not (lacks or extra), f"{table} lacks {lacks!s:.1500}\nand has {extra!s:.1500}"


def _select(connection, table, expressions, where):
    name = sql.Identifier(*table)
    kind = "SELECT relkind FROM pg_class WHERE oid = %s::regclass"
    only = "" if connection.execute(kind, [name.as_string()]).fetchone() == ("p",) else "ONLY"
    query = sql.SQL("SELECT {} FROM {} {} WHERE {}")
    listed = sql.SQL(", ").join(expressions)
    return connection.execute(query.format(listed, sql.SQL(only), name, sql.SQL(where))).fetchall()


def _text(name):
    return sql.SQL(_TEXT).format(sql.Identifier(name))


def _elements(name):
    return sql.SQL(_ELEMENTS).format(sql.Identifier(name))


def _is_list(kind):
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def _expected(kind, text, elements):
    try:
        if text is not None and _is_list(kind):
            return tuple(_plain(_parsed(kind.value_type, each)) for each in json.loads(elements))
        return _plain(_parsed(kind, text))
    except (ValueError, TypeError):
        return "rescued", text


def _parsed(kind, text):
    if text is None:
        return None
    if pa.types.is_decimal(kind):
        whole, _, places = text.lstrip("-0").partition(".")
        fits = len(whole) <= kind.precision - kind.scale and len(places.rstrip("0")) <= kind.scale
        if not (fits and Decimal(text).is_finite()):
            raise ValueError(text)
    parsers = [
        (pa.types.is_boolean, {"t": True, "f": False}.get),
        (pa.types.is_integer, int),
        (pa.types.is_floating, lambda text: pa.scalar(float(text), kind).as_py()),
        (pa.types.is_decimal, Decimal),
        (pa.types.is_date, date.fromisoformat),
        (pa.types.is_timestamp, datetime.fromisoformat),
        (lambda kind: "binary" in str(kind), lambda text: bytes.fromhex(text[2:])),
    ]
    return next((parse for test, parse in parsers if test(kind)), str)(text)


def _plain(value):
    """Hashable, with NaN equal to itself and -0.0 unequal to 0.0."""
    if isinstance(value, list):
        return tuple(map(_plain, value))
    return ("float", repr(value)) if isinstance(value, float) else value
