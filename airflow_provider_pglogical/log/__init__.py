"""The log: the files at `log_uri`, into which the source is captured and from which sinks are fed.

`store` holds the files, and `log` reads and writes them as documents. `formats` has the documents
that many modules share; each other kind lies in the module that writes it. `table_log` is one
table's view of it all, `retention` deletes, and `migrations` reads what earlier releases stored.
"""
