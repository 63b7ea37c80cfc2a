"""Which column is which, in a Relation message that lies between two definitions."""

import pytest

from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.protocol import oids
from airflow_provider_pglogical.protocol.messages import Attribute, Relation
from airflow_provider_pglogical.source.evolution import locate, locate_by_name


def definition(text):
    """A word per attnum. `-` is a dropped column, and `'` marks one that was altered."""
    words = text.split()
    columns = tuple(
        Column(attnum, word.rstrip("'"), oids.INT4, "integer", oids.INT4, -1, version=word)
        for attnum, word in enumerate(words, 1)
        if word != "-"
    )
    return Definition("public.t", 1, columns, len(words), (), ())


@pytest.mark.parametrize(
    ("before", "after", "sent", "attnums"),
    [
        ("a b", "a b", "a b", (1, 2)),
        ("a b", "a b", "b a", None),  # no rename shows in the catalog
        ("a b", "b' a'", "a x", (1, 2)),  # names were swapped, so the order decides
        ("a b", "a b c", "a b", (1, 2)),  # before the column was added
        ("a b", "a b c", "a b c", (1, 2, 3)),
        ("a b c", "a - c", "a c", (1, 3)),
        ("a b c", "a - c", "a b c", (1, 2, 3)),
        ("a b", "a - b", "a b", None),  # the old b, or the new one
        ("a b", "a b", "a", None),
    ],
)
def test_a_message_must_fit_in_exactly_one_way(before, after, sent, attnums):
    attributes = tuple(Attribute(name, False, oids.INT4) for name in sent.split())
    relation = Relation(1, "public", "t", "d", attributes)
    assert locate(relation, 1, [definition(before), definition(after)]) == attnums


@pytest.mark.parametrize(
    ("before", "after", "sent", "attnums"),
    [
        ("a b", "a - b", "a b", (1, 0)),
        ("a b", "a - c", "a b", (1, 2)),
        ("a b", "a - c", "a c", (1, 3)),
        ("a b", "a - c", "a x", (1, 0)),
        ("a b", "a - - c", "a c", (1, 0)),  # the column that came and went may have been c
    ],
)
def test_names_tell_the_columns_that_never_shared_theirs(before, after, sent, attnums):
    attributes = tuple(Attribute(name, False, oids.INT4) for name in sent.split())
    relation = Relation(1, "public", "t", "d", attributes)
    assert locate_by_name(relation, [definition(before), definition(after)]) == attnums
