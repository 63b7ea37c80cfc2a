"""SQL that makes and changes the benchmarks' tables."""

from collections.abc import Iterable
from pathlib import Path

ORDERS = Path(__file__).with_name("orders.sql").read_text()
SMALL_TABLE_ROWS, SMALL_TABLE_CHANGES = 2000, 160
_KEYS = {"bigint": "g", "uuid": "md5(g::text)::uuid"}


def single_inserts(count: int) -> str:
    """So many transactions, each of one new order."""
    return f"""
        SET synchronous_commit = off;
        DO $$ BEGIN FOR g IN 1 .. {count} LOOP
            INSERT INTO orders VALUES (
                g, g % 50000, 'new', g % 1000, g % 10, now(), now(), false, md5(g::text)::uuid,
                md5(g::text));
            COMMIT;
        END LOOP; END $$;
    """


def filled(table: str, rows: int, key: str = "bigint") -> str:
    """A table of the orders' ten columns, with a key of this type."""
    return f"""
        CREATE TABLE {table} AS
        SELECT {_KEYS[key]}::{key} id, g % 50000 customer_id, 'new' status,
               (g % 1000)::numeric(12,2) amount, g % 10 qty, now() created_at, now() updated_at,
               false paid, md5(g::text)::uuid ref, md5(g::text) note
        FROM generate_series(1, {rows}) g;
        ALTER TABLE {table} ADD PRIMARY KEY (id);
    """


def scatter(table: str, rows: int, updates: int, key: str = "bigint", shift: int = 0) -> str:
    """Update evenly spaced rows of a `filled` table. Each `shift` picks others."""
    step = rows // updates
    keys = f"SELECT {_KEYS[key]} FROM generate_series({1 + shift % step}, {rows}, {step}) g"
    return f"UPDATE {table} SET qty = qty + 1 WHERE id IN ({keys});"


def small_tables(count: int, rows: int = SMALL_TABLE_ROWS) -> str:
    return "".join(filled(f"t{number}", rows) for number in range(count))


def mixed_changes(count: int) -> str:
    """Inserts, updates and deletes in each of so many `small_tables`. It can run once."""
    quarter = SMALL_TABLE_CHANGES // 4
    return "".join(
        f"""
        INSERT INTO t{number} (id, qty, note)
        SELECT -g, g, 'added' FROM generate_series(1, {quarter}) g;
        {scatter(f"t{number}", SMALL_TABLE_ROWS, 2 * quarter)}
        DELETE FROM t{number} WHERE id <= {quarter} AND id > 0;
        """
        for number in range(count)
    )


def touch(numbers: Iterable[int]) -> str:
    """Update every row of these `small_tables`."""
    return "".join(f"UPDATE t{number} SET qty = qty + 1;" for number in numbers)
