"""Merged tables, in any sink.

A member is one source table among those of a merged table. To a job it is a table like any other,
with a layout and a watermark of its own. `writer.MergingWriter` stands between the job and the
sink's writer, which only ever sees the merged table, and gets one commit for all its members.
"""
