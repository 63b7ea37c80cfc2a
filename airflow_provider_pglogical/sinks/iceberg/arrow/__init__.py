"""The Arrow writer: tasks write an Iceberg table's files through `sinks.lake`, with no JAR.

| Module | Job |
|---|---|
| `writer` | The `SinkWriter`, which runs on the driver |
| `draft` | The steps of a commit that run in tasks |
| `transaction` | One change to a table's metadata: its schema, its snapshot and its properties |
| `evolution` | The schema and partitioning that a layout calls for |
| `data_files` | Iceberg's side of Parquet files: field ids, partitions and delete files |
| `shapes` | What follows from a schema for those files |
| `metrics` | The counts and bounds of a file that is written |
| `mending` | Find the faulty files of earlier releases |
| `manifests` | List a snapshot's files, and write the next snapshot |
| `avro` | The bytes of manifests and of their list |
| `updates` | The changes to metadata that PyIceberg lacks |
| `expiry` | Which snapshots go |
| `cleanup` | Delete the files that nothing needs |
| `tables` | What the writer needs of a table in any catalog |
| `catalog`, `storage` | PyIceberg's catalogs, and its access to files |
| `folder_catalog` | Iceberg's file-system catalog, which PyIceberg lacks |
"""

import pyiceberg

from airflow_provider_pglogical.errors import ConfigurationError

# This runs on each node, before anything of the writer does.
if tuple(map(int, pyiceberg.__version__.split(".")[:2])) < (0, 11):
    raise ConfigurationError(
        f"A Spark node has PyIceberg {pyiceberg.__version__}, and the Arrow writer needs 0.11. "
        "Upgrade it on the driver and on every executor, or use IcebergSink(writer='spark')."
    )
