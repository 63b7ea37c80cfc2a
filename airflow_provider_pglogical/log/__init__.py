"""The log: the files at `log_uri`, into which the source is captured and from which sinks are fed.

`store` holds the files, `documents` reads and writes dataclasses as such, and `log` knows where
they lie. `formats` has those that many modules share; any other is in the module that writes it.
`table_log` is one table's view, `retention` deletes, and `migrations` reads format 1.
"""
