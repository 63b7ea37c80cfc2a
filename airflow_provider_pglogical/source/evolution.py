"""Which changes to a table the stream can be followed across.

The catalog is read after a window's end, so all that is known is how it looked before the window
and after it. Where that leaves any doubt about a row, the table needs a new base, or the row's
partition a new copy.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from airflow_provider_pglogical.log.definition import Column, Definition, Leaf
from airflow_provider_pglogical.protocol import oids
from airflow_provider_pglogical.protocol.messages import Attribute, Relation

_SAME_TEXT = {oids.TEXT, oids.VARCHAR}


class LeafChange(NamedTuple):
    """Something that may have changed one leaf's rows without a message."""

    kind: Literal["arrival", "alteration", "removal"]
    leaf: Leaf
    reason: str


def obstacle(old: Definition, new: Definition) -> str | None:
    """What may have changed any leaf's rows between these definitions without a message."""
    return None if old == new else next(_obstacles(old, new), None)


def leaf_changes(old: Definition, new: Definition) -> Iterator[LeafChange]:
    """What may have changed some leaves' rows between these definitions, apart from rewrites."""
    if old.leaves == new.leaves or old.relation != new.relation:
        return
    before, after = ({leaf.oid: leaf for leaf in each.leaves} for each in (old, new))
    for leaf in (each for each in old.leaves if each.oid not in after):
        yield LeafChange("removal", leaf, f"partition {leaf.name} was detached or dropped")
    for leaf in new.leaves:
        if (was := before.get(leaf.oid)) is None:
            if not leaf.born_attached:
                yield LeafChange("arrival", leaf, f"partition {leaf.name} was attached")
            elif not any(_published_alike(other, leaf) for other in old.leaves):
                reason = f"partition {leaf.name} was not published from its start"
                yield LeafChange("arrival", leaf, reason)
        elif was.attachment != leaf.attachment:
            yield LeafChange("alteration", leaf, f"partition {leaf.name} was detached and attached")
        elif not _published_alike(was, leaf):
            yield LeafChange("alteration", leaf, f"the way {leaf.name} is published changed")


def unexplained_rewrites(
    old: Definition,
    new: Definition,
    truncating_xids: Mapping[int, Container[int]],
    *,
    by_trigger: bool,
) -> Iterator[LeafChange]:
    """What leaves' new files may hide, where the truncations that were sent do not explain them.

    Nothing is sent while a leaf is unlogged. Where truncations are sent `by_trigger`, as under
    pglogical, nothing is sent of one while triggers are off either.
    """
    before = {leaf.oid: leaf for leaf in old.leaves}
    for leaf in new.leaves:
        was = before.get(leaf.oid)
        if not _is_rewritten(was, leaf):
            continue
        seen_truncated = int(leaf.version) in truncating_xids.get(leaf.oid, ())
        if was and was.toast_oid:
            stayed_logged = was.toast_oid == leaf.toast_oid
        else:
            stayed_logged = seen_truncated and leaf.truncated
        if not (stayed_logged or leaf.stays_logged):
            yield LeafChange("alteration", leaf, f"{leaf.name} may have been unlogged for a time")
        elif by_trigger and not seen_truncated:
            reason = f"{leaf.name} may have been truncated while its triggers were off"
            yield LeafChange("alteration", leaf, reason)
        elif not (leaf.sends_truncations and (was or leaf).sends_truncations):
            reason = f"{leaf.name} may have been truncated, which its publication does not send"
            yield LeafChange("alteration", leaf, reason)


def key_was_enforced(old: Definition, new: Definition) -> bool:
    """Whether one index or constraint has stood for the key from one definition to the other."""
    known = {*map(str, old.key_objects), old.key_version}  # format 1 has only the latter
    return not new.key or not known.isdisjoint(map(str, new.key_objects))


def altered_types(versions: Sequence[Definition]) -> list[Column]:
    """Columns with labels or fields that are new, and may have had other names in between."""
    oldest = {column.attnum: column.type_versions for column in versions[0].columns}
    return [c for c in versions[-1].mirrored if c.type_versions != oldest.get(c.attnum, ())]


def altered_keys(versions: Sequence[Definition]) -> list[Column]:
    """Columns of the key that were altered, and so may have allowed NULL in between."""
    key = map(versions[-1].by_attnum.__getitem__, versions[-1].key)
    return [
        c for c in key if any(e.by_attnum.get(c.attnum, c).version != c.version for e in versions)
    ]


def unaltered(versions: Sequence[Definition]) -> set[int]:
    """The attnums of the columns that all versions have, and that no DDL touched in between."""
    rows = ({(column.attnum, column.version) for column in each.columns} for each in versions)
    return {attnum for attnum, _ in set.intersection(*rows)}


def _obstacles(old: Definition, new: Definition) -> Iterator[str]:
    if old.problem or new.problem:
        yield "it could not be followed for a time"
    if old.generation != new.generation:
        yield "the source is on another server, or in another database"
    if old.oid != new.oid:
        yield "another table took its name"
    if old.hash_key_id and new.hash_key_id not in ("", old.hash_key_id):
        yield "the key for hash_columns changed, and the log holds only hashes"
    if old.append_only != new.append_only:
        yield f"append_only was turned {'on' if new.append_only else 'off'}"
    # Under FULL, nothing in the stream shows that the key was gone for a time.
    full = old.key_version or new.key_version
    if old.key != new.key or (full and not key_was_enforced(old, new)):
        yield "its key changed"
    before = {leaf.oid: leaf for leaf in old.leaves}
    pairs = [(before.get(leaf.oid), leaf) for leaf in new.leaves]
    stayed = [(was, leaf) for was, leaf in pairs if was and was.attachment == leaf.attachment]
    if old.via_root != new.via_root or (
        stayed and not any(_published_alike(was, leaf) for was, leaf in stayed if was)
    ):
        yield "the way it is published changed"
    if new.via_root and any(_is_rewritten(*pair) for pair in pairs):
        yield "a partition may have been truncated, which publish_via_partition_root hides"
    # ALTER TABLE rewrites every leaf or none. A leaf that was attached since is copied anyway.
    born = (leaf for was, leaf in pairs if not was and leaf.born_attached)
    rewritten = (
        all(_is_rewritten(*pair) for pair in stayed)
        if stayed
        else any(_is_rewritten(None, leaf) for leaf in born)
    )
    yield from _column_obstacles(old, new, rewritten)


def _is_rewritten(was: Leaf | None, leaf: Leaf) -> bool:
    return leaf.filenode != (was.filenode if was else leaf.oid)  # a first file has its table's OID


def _published_alike(was: Leaf, leaf: Leaf) -> bool:
    same_membership = was.membership and was.membership == leaf.membership
    return bool(same_membership) or was.publishing == leaf.publishing


def _column_obstacles(old: Definition, new: Definition, rewritten: bool) -> Iterator[str]:
    for column in new.mirrored:
        was = old.by_attnum.get(column.attnum)
        if rewritten and (was is None or was.version != column.version):
            yield f"column {column.name!r} changed, and the table may have been rewritten"
        if column.attnum > old.last_attnum:
            if column.type_versions and column.missing is not None:
                yield f"column {column.name!r} was added with a default of a user-defined type"
            if column.missing_varies:
                yield f"column {column.name!r} was added with another default in each partition"
        elif was is None or not was.mirrored:
            yield f"column {column.name!r} was left out before"
        elif was.hashed and not column.hashed:
            yield f"column {column.name!r} was hashed before"
        elif was.base_oid != column.base_oid and {was.base_oid, column.base_oid} != _SAME_TEXT:
            yield f"column {column.name!r} changed from {was.type_sql} to {column.type_sql}"
        elif not set(was.type_versions) <= set(column.type_versions):
            yield f"the type of column {column.name!r} was altered"
        elif not _same_missing(was, column):
            yield f"the value of column {column.name!r} in old rows may have changed"


def _same_missing(was: Column, column: Column) -> bool:
    """A value can only go, as in a rewrite, so one that is hashed by now need not be compared."""
    if was.hashed == column.hashed:
        return was.missing == column.missing
    return (was.missing is None) == (column.missing is None)


class _Candidate(NamedTuple):
    """A column that the table had at some time between the definitions."""

    attnum: int
    name: str | None  # None if it may have had any
    type_oids: set[int]  # empty if it may have had any
    added: bool
    dropped: bool

    def fits(self, attribute: Attribute) -> bool:
        typed = not self.type_oids or attribute.type_oid in (None, *self.type_oids)
        return typed and self.name in (None, attribute.name)


def locate(relation: Relation, oid: int, versions: Sequence[Definition]) -> tuple[int, ...] | None:
    """The attnum of each column of a Relation message, or None if there is any doubt.

    `versions` holds the definitions that it may lie between, oldest first. Names can be swapped and
    reused, but columns keep their order, so the message must fit in exactly one way.
    """
    candidates, attributes = _candidates(oid, versions), relation.attributes
    if not any(each.added or each.dropped for each in candidates):  # the usual case has one way
        fits = len(candidates) == len(attributes) and all(
            map(_Candidate.fits, candidates, attributes)
        )
        return tuple(each.attnum for each in candidates) if fits else None
    ways: list[tuple[int, ...]] = [()]
    matches: set[tuple[int, ...]] = set()
    for index in range(len(candidates) + 1):
        whole = [way for way in ways if len(way) == len(attributes)]
        if whole and all(later.added or later.dropped for later in candidates[index:]):
            matches.update(whole)
        if index == len(candidates):
            break
        column = candidates[index]
        taken = [
            (*way, column.attnum)
            for way in ways
            if len(way) < len(attributes) and column.fits(attributes[len(way)])
        ]
        ways = _two_per_length(taken + ways if column.dropped else taken)
    return matches.pop() if len(matches) == 1 else None


def locate_by_name(relation: Relation, versions: Sequence[Definition]) -> tuple[int, ...]:
    """Where `locate` fails: the attnum of each column whose name only one has had, or else 0."""
    versions = [each for each in versions if each.relation == versions[-1].relation]
    columns = [column for each in versions for column in each.columns]
    added = range(versions[0].last_attnum + 1, versions[-1].last_attnum + 1)
    # A column that came and went between two captures may have had any name that was free.
    all_known = {column.attnum for column in columns}.issuperset(added)

    def attnum(attribute: Attribute) -> int:
        named = [column for column in columns if column.name == attribute.name]
        typed = {c.attnum for c in named if attribute.type_oid in (None, c.type_oid)}
        attnums = typed or {column.attnum for column in named}
        return (
            min(attnums) if len(attnums) == 1 and (all_known or len(named) == len(versions)) else 0
        )

    found = list(map(attnum, relation.attributes))
    return tuple(each if found.count(each) == 1 else 0 for each in found)


def _two_per_length(ways: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Two ways are as ambiguous as many, and keeping two keeps the search linear."""
    by_length: dict[int, list[tuple[int, ...]]] = {}
    for way in ways:
        by_length.setdefault(len(way), []).append(way)
    return [way for group in by_length.values() for way in group[:2]]


def _candidates(oid: int, versions: Sequence[Definition]) -> list[_Candidate]:
    oldest, newest = versions[0], versions[-1]
    # A leaf that was attached since may have an order of its own.
    orders = (leaf.order for each in versions for leaf in each.leaves if leaf.oid == oid)
    order = [n for n in next(orders, ()) if n <= oldest.last_attnum]
    if set(order) != oldest.by_attnum.keys():
        order = list(oldest.by_attnum)
    candidates, stable = [], unaltered(versions)
    for attnum in (*order, *range(oldest.last_attnum + 1, newest.last_attnum + 1)):
        seen = [each.by_attnum[attnum] for each in versions if attnum in each.by_attnum]
        candidates.append(
            _Candidate(
                attnum,
                name=seen[0].name if attnum in stable else None,
                type_oids={column.type_oid for column in seen},
                added=attnum > oldest.last_attnum,
                dropped=attnum not in newest.by_attnum,
            )
        )
    return candidates
