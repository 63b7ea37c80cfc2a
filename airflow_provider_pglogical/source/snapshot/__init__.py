"""Snapshots: copy tables from the source into the log, as bases.

`scheduling` chooses the tables, and the way for each. Every way begins with a plan, which divides
a table into `ranges` at an `export`. `one_view` copies those under that export. `resumable` copies
each by itself, and then makes them consistent in a `last_pass`. `snapshotter` has what they share.
After a gap, a `proof` comes first, and spares the leaves whose rows the log still has.
"""
