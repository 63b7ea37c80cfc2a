"""The columns of a table in the target, and how the log's values get into and out of them."""

from dataclasses import dataclass

from psycopg.rows import args_row

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.log.layout import Field
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.postgres.type_shapes import Shape
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.sinks.postgres import money
from airflow_provider_pglogical.sinks.postgres.pool import prepared

# It runs for each table of each batch, so it must find all that it needs by an index.
_COLUMNS = """
    WITH own (oid) AS MATERIALIZED (SELECT to_regclass(%s)::oid),
    indexes AS MATERIALIZED (
        SELECT indkey, indexprs IS NOT NULL AS computed FROM pg_index
        WHERE indrelid = (TABLE own) AND (indisunique OR indisexclusion))
    SELECT attname, atttypid, atttypmod, format_type(atttypid, atttypmod),
           format_type(atttypid, -1),
           format_type(coalesce(CASE WHEN NOT built_in THEN (
               SELECT nullif(typbasetype, 0) FROM pg_type WHERE oid = atttypid) END, atttypid), -1),
           coalesce(CASE WHEN NOT built_in THEN (
               WITH RECURSIVE bases (oid) AS (
                   SELECT atttypid UNION SELECT typbasetype FROM pg_type JOIN bases USING (oid))
               SELECT oprnamespace::regnamespace::text FROM bases JOIN pg_operator o
                   ON oprname = '=' AND oprleft = bases.oid AND oprright = bases.oid
               ORDER BY o.oid LIMIT 1) END, 'pg_catalog'),
           attgenerated <> '', atthasdef,
           attidentity <> '' OR EXISTS (SELECT FROM indexes WHERE attnum = ANY(indkey) OR computed)
    FROM pg_attribute, LATERAL (SELECT atttypid < 10000) AS type (built_in)
    WHERE attrelid = (TABLE own) AND attnum > 0 AND NOT attisdropped
"""


@dataclass(frozen=True)
class Column:
    """In its SQL, the table is aliased `t`. A `field` is what the source has in the column."""

    name: str
    oid: int  # of its type
    typmod: int
    type: str
    bare_type: str  # without the modifier
    base_type: str  # the bare type, or the one below if that is a domain
    operator_schema: str  # an extension's type has its `=` in its own schema
    generated: bool
    has_default: bool
    is_unique: bool

    @property
    def sql(self) -> str:
        return f"t.{quote(self.name)}"

    def cast(self, value: str, field: Field | None = None) -> str:
        """SQL for a logged value in the column's type.

        That is without the modifier, since a cast cuts silently where an assignment objects.
        """
        if field and (places := self.amount_places(field)) is not None:
            return money.as_amount(value, places)
        if self.base_type == "regclass":  # its cast from text refuses a dropped relation's number
            value = f"regclassin(textout({value}))"
        return f"{value}::{self.bare_type}"

    def equals(self, value: str, field: Field) -> str:
        """SQL for whether it has a logged value, by the equality that an index has."""
        return f"{self.sql} OPERATOR({self.operator_schema}.=) {self.cast(value, field)}"

    def as_logged(self, field: Field) -> str:
        """SQL for its value, which prints as the log has it."""
        places = self.amount_places(field)
        return self.sql if places is None else money.as_logged(self.sql, places)

    def amount_places(self, field: Field) -> int | None:
        """Those of the source's money, if the column holds that as a number."""
        return money.places(source_shape(field)) if self.type == "numeric" else None


def read(connection: Connection, table: TableName) -> dict[str, Column]:
    columns = prepared(connection, _COLUMNS, [table.sql], args_row(Column))
    return {column.name: column for column in columns}


def source_shape(field: Field) -> Shape | None:
    """None where the name says all. A field that has become text still has its column's shape."""
    return Shape.parse(field.shape) if field.shape and field.type != "text" else None
