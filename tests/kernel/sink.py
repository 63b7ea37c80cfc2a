"""A table in memory. It gives the kernel no row and no column that it did not ask for."""

from functools import partial

import pyarrow as pa

from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.edit import ADDRESS, StoredRows
from airflow_provider_pglogical.log.layout import RESCUED


class Sink:
    def __init__(self, *, addressed):
        self.addressed, self.layout, self.table = addressed, None, None

    def stored_rows(self):
        return StoredRows(self._scan, len(self.table), self.table.nbytes, self.addressed)

    def commit(self, layout, edits, *, replace):
        empty = records.to_rows({}, layout, 0)
        kept = [] if replace else self._renamed(layout)
        removed = [row for edit in edits if edit.remove for row in edit.remove.to_pylist()]
        if self.addressed:
            gone = {row[ADDRESS] for row in removed}
            assert len(gone) == len(removed)
            kept = [row for address, row in enumerate(kept) if address not in gone]
        elif layout.key:
            names = [field.name for field in layout.key_fields]
            kept = [row for row in kept if {name: row[name] for name in names} not in removed]
        else:
            for row in removed:
                kept.remove(row)
        added = (edit.add for edit in edits if edit.add)
        batches = [pa.RecordBatch.from_pylist(kept, empty.schema), *added]
        self.layout, self.table = layout, pa.Table.from_batches(batches)

    def texts(self):
        """Each row, by attnum. A rescued value counts in place of its column's."""
        rows = self.table.to_pylist()
        return [
            {
                field.attnum: dict(row.get(RESCUED) or ()).get(field.name, row[field.name])
                for field in self.layout.fields
            }
            for row in rows
        ]

    def _renamed(self, layout):
        old = {field.attnum: field.name for field in self.layout.fields}
        return [
            {field.name: row.get(old.get(field.attnum)) for field in layout.fields}
            | ({RESCUED: row[RESCUED]} if layout.typed else {})
            for row in self.table.to_pylist()
        ]

    def _scan(self, lookup):
        table = self.table.append_column(ADDRESS, pa.array(range(len(self.table)), pa.int64()))
        keys, readers = lookup.keys and lookup.keys.to_pylist(), []
        for batch in table.combine_chunks().to_batches(7):
            if lookup.matches:
                batch = batch.filter(lookup.matches(batch.select(lookup.tested)))
            if keys:
                wanted = [row in keys for row in batch.select(list(keys[0])).to_pylist()]
                batch = batch.filter(pa.array(wanted, pa.bool_()))
            if lookup.bounds:
                low, high = lookup.bounds
                within = [low <= int(key) <= high for key in batch[0].to_pylist()]
                batch = batch.filter(pa.array(within, pa.bool_()))
            columns = [*lookup.columns, *[ADDRESS] * self.addressed]
            readers.append(partial(list, [batch.select(columns)]))
        return readers
