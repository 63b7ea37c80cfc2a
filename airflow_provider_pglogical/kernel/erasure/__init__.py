"""Find some rows wherever they are stored, and remove them.

`logged` and `stored` read the log's and the sinks' rows as text. A `sieve` picks the traces of the
rows that are sought, and `lives` works out from all traces which rows are to go.
"""
