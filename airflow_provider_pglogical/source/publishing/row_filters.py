"""`Table(where=...)`: what text may go into a publication, and which text a filter came from."""

import json
import re
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping

import psycopg

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.postgres.connection import Connection, is_transient, literal, scalar
from airflow_provider_pglogical.protocol.identifiers import quote

# The columns that a row of pg_publication_rel filters by. Unlike its text, they need no lock.
COLUMNS = r"""ARRAY(SELECT attname::text FROM pg_attribute
    WHERE attrelid = prrelid AND attnum IN (
        SELECT found[1]::int FROM regexp_matches(prqual::text, ':varattno (\d+)', 'g') found))"""
_TRIED = f"""
    SELECT {COLUMNS} FROM pg_publication_rel
    WHERE prpubid = (SELECT oid FROM pg_publication WHERE pubname = %s) LIMIT 1
"""
_COMMENT = "SELECT obj_description(oid, 'pg_publication') FROM pg_publication WHERE pubname = %s"
_HEADING = "Row filters, by the OIDs in pg_publication_rel: "
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")


def not_one_expression(where: str) -> str | None:
    """Whatever passes cannot leave the parentheses that it is put in.

    Comments, dollar quotes and escaped quotes are refused, so that the server can only find the
    same strings as `_QUOTED` does.
    """
    bare, depth = _QUOTED.sub(" ", where), 0
    for character in bare:
        depth += {"(": 1, ")": -1}.get(character, 0)
        if depth < 0:
            break
    if stray := re.search(r"\\'|\x00", where) or re.search(r"""[;$'"]|--|/\*""", bare):
        found = "an open quote" if stray[0] in ("'", '"') else repr(stray[0])
    elif depth:
        found = "unbalanced parentheses"
    else:
        return None
    return (
        f"Its where has {found}, but must be one SQL expression. Write it without semicolons, "
        "comments, dollar quotes or a backslash before a quote."
    )


def try_out(connection: Connection, tables: Iterable[TableName], where: str) -> list[str]:
    """Have the server judge a filter in a transaction that is undone, and return its columns."""
    name = f"trial_{uuid.uuid4().hex}"
    members = ", ".join(f"ONLY {table.sql} WHERE ({where})" for table in tables)
    try:
        with connection.transaction(force_rollback=True):
            connection.execute("SET LOCAL lock_timeout = '5s'")
            connection.execute(f"CREATE PUBLICATION {name} FOR TABLE {members}")
            return list(scalar(connection, _TRIED, name))
    except psycopg.DatabaseError as error:
        if connection.closed or not error.sqlstate:
            raise
        said = " ".join(filter(None, [f"{error.diag.message_primary}.", error.diag.message_detail]))
        if is_transient(error):
            raise PglogicalError(f"Its where could not be tried out: {said} Retry.") from None
        raise PglogicalError(f"The server refuses its where: {said} Correct it.") from None


def recorded(connection: Connection, publication: str) -> dict[int, str]:
    """The `where` from which the pipeline made each row of pg_publication_rel.

    The server keeps only a parse tree. The texts are in the publication's comment, which commits
    with the rows, and so agrees with them in every snapshot.
    """
    comment = scalar(connection, _COMMENT, publication) or ""
    try:
        by_text = json.loads(comment.removeprefix(_HEADING)) if comment.startswith(_HEADING) else {}
    except ValueError:
        return {}  # someone has edited it, so the filters are published again
    return {oid: text for text, oids in by_text.items() for oid in oids}


def record(connection: Connection, publication: str, texts: Mapping[int, str]) -> None:
    by_text = defaultdict(list)
    for oid, text in sorted(texts.items()):
        by_text[text].append(oid)
    comment = literal(_HEADING + json.dumps(by_text))
    connection.execute(f"COMMENT ON PUBLICATION {quote(publication)} IS {comment}")
