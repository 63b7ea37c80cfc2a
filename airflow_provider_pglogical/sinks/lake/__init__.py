"""What Iceberg and Delta tables share, which is all but their metadata.

A format implements `files.TableFiles`. With that, `scan` finds stored rows, `edits` turns a
commit's edits into changed files, and `compaction` merges files. The format then commits those.
"""
