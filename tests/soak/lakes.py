"""Read the soak's lakes, by PyIceberg and delta-rs. Nothing here uses the product."""

import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder
from pyarrow import fs

from dev.lake import iceberg_table


def among(rig, *names):
    """Those that the pipeline has. Without Spark, there is no SQL writer."""
    return [sink.name for sink in rig.pipeline.sinks if sink.name in names]


def rows(rig, lake, table, version=None, where=None, columns=("*",)):
    """Each reader skips files by their statistics for the condition `where`."""
    if lake != "delta":
        stored = iceberg_table(rig.folder / lake / table)
        return stored.scan(where or "true", tuple(columns), snapshot_id=version).to_arrow()
    options = rig.storage_options | {"allow_http": "true"}
    stored = DeltaTable(f"s3://lake/delta/{table}", version, options)
    query = f"SELECT {', '.join(columns)} FROM t WHERE {where or 'true'}"
    return pa.table(QueryBuilder().register("t", stored).execute(query).read_all())


def download(rig, prefix, folder):
    keys = rig.storage_options
    bucket = fs.S3FileSystem(
        access_key=keys["access_key_id"],
        secret_key=keys["secret_access_key"],
        endpoint_override=keys["endpoint"],
        region=keys["region"],
    )
    for file in bucket.get_file_info(fs.FileSelector(f"lake/{prefix}", recursive=True)):
        if file.is_file:
            (copy := folder / file.path).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(bucket.open_input_stream(file.path).read())
