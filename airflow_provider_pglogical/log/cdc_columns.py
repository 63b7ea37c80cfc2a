"""Metadata columns: those that tell analysts when and how a row changed.

They are fields of a layout like any other, under attnums that no source column can have.
"""

FIRST = 10_001
OPERATION, TIME, LSN, SYNCED_AT, DELETED, VALID_TO, ENDED_BY = range(FIRST, FIRST + 7)
PIPELINE, SCHEMA = range(FIRST + 7, FIRST + 9)

METADATA = {
    OPERATION: "_cdc_operation",
    TIME: "_cdc_commit_time",
    LSN: "_cdc_commit_lsn",
    SYNCED_AT: "_cdc_synced_at",
}
SOFT = METADATA | {DELETED: "_cdc_deleted"}
HISTORY = {
    TIME: "_cdc_valid_from",
    VALID_TO: "_cdc_valid_to",
    LSN: "_cdc_commit_lsn",
    OPERATION: "_cdc_operation",
    ENDED_BY: "_cdc_ended_by",
}
MEMBER = {PIPELINE: "_cdc_pipeline", SCHEMA: "_cdc_schema"}  # whose a merged table's row is
# In a lake, and in PostgreSQL.
TYPES = {
    **dict.fromkeys((OPERATION, ENDED_BY, *MEMBER), ("string", "text")),
    **dict.fromkeys((TIME, SYNCED_AT, VALID_TO), ("timestamp", "timestamp with time zone")),
    LSN: ("bigint", "pg_lsn"),
    DELETED: ("boolean", "boolean"),
}
