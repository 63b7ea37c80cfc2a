"""A commit to a Delta table in the making, from the kernel's edits to the actions of its entry."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.kernel.edit import DivergedError, Edit, StoredRows
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.sinks.delta import change_feed, features, files, partitions, schema
from airflow_provider_pglogical.sinks.delta.log import Action, Snapshot
from airflow_provider_pglogical.sinks.interface import Commit, Draft
from airflow_provider_pglogical.sinks.lake import edits


class DeltaDraft(Draft):
    """Edits to one version of a table."""

    def __init__(self, store: Store, base: Snapshot, commit: Commit) -> None:
        self._store, self._base, self._commit = (
            store,
            base.only("metaData", "protocol", "add"),
            commit,
        )
        if commit.replace:
            partitioning = partitions.possible(commit.layout)
        else:
            self._require_fit()
            new_names = {old: new for new, old in schema.old_names(commit).items()}
            partitioning = [new_names.get(name, name) for name in base.partition_columns]
        self._altering = schema.changes(base, commit, partitioning)
        altered = base.only("metaData", "protocol").after(self._altering)
        features.require_honoured(altered, store.uri)
        self._has_feed = features.is_on(altered, features.CHANGE_FEED)
        self._is_append_only = features.is_on(altered, "appendOnly")
        self._files = files.DeltaFiles.of(store, altered, commit.layout)
        if commit.previous and not commit.replace:
            # Without column mapping, which many readers lack, Delta can only add columns.
            old = {(f.attnum, f.name, f.type) for f in commit.previous.layout.fields}
            if not old <= {(f.attnum, f.name, f.type) for f in commit.layout.fields}:
                names = dict.fromkeys(f.name for f in commit.layout.fields) | schema.old_names(
                    commit
                )
                self._files = replace(self._files, outdated=True, stored_names=names)

    def stored_rows(self) -> StoredRows:
        assert self._commit.previous
        return files.stored_rows(self._store, self._base, self._commit.previous.layout)

    def stage(self, changes: Iterable[Edit]) -> edits.Staged:
        return edits.stage(self._files, changes)

    def finish(
        self, staged: Sequence[edits.Staged], watermark: Watermark, tasks: Tasks
    ) -> list[Action]:
        commit, added = self._commit, [add for each in staged for add in each.added]
        altering, live = self._altering, list(files.live_files(self._store, self._base))
        if (unfit := partitions.unfit(added)) and not commit.replace:
            raise DivergedError(
                f"Delta cannot keep a value of {min(unfit)!r} in a partition column."
            )
        if unfit:  # the new files have all their columns, so only the log has to change
            fit = [name for name in self._files.partition_columns if name not in unfit]
            altering = schema.changes(self._base, commit, fit)
            for add in added:
                add["partitionValues"] = {name: add["partitionValues"][name] for name in fit}
        changes = edits.finish(self._files, live, staged, commit, tasks)
        if self._is_append_only and (changes.removed or changes.deletes):
            raise PglogicalError(
                f"{self._store.uri} has the Delta feature appendOnly, but some of its rows have to "
                "go or change. Set delta.appendOnly to false in Table(properties=...)."
            )
        actions = [*altering, *files.actions(changes, data_change=True)]
        if self._has_feed and not (commit.replace or commit.erases or self._files.outdated):
            actions += change_feed.write(self._files, live, staged, tasks)
        return actions

    def discard(self) -> None:
        self._store.delete(path for path in self._store.list() if self._files.tag in path)

    def _require_fit(self) -> None:
        previous, base = self._commit.previous, self._base
        if not (previous and schema.fits(base, previous.layout, self._commit.layout)):
            raise DivergedError(f"The columns of {self._store.uri} have been changed.")
        texts = {field.name for field in previous.layout.fields if field.type == "string"}
        values = (each for add in base.all("add") for each in add["partitionValues"].items())
        if previous.format == 1 and any(name in texts and not text for name, text in values):
            raise DivergedError("An earlier release may have stored a partition's value as NULL.")
