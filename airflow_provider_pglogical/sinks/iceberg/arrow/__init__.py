"""The Arrow writer: executors write an Iceberg table's files, and no JAR is involved.

| Module | Job |
|---|---|
| `writer` | The `SinkWriter`, which runs on the driver |
| `small`, `large` | Carry out an edit: within one task, or over many |
| `draft` | One commit in the making: its schema, its files and its snapshot |
| `evolution` | The changes to schema and partitioning that a layout calls for |
| `data_files` | Read and write Parquet files, with positions |
| `metrics` | The counts and bounds of a file that is written |
| `mending` | Find the faulty files of earlier releases |
| `manifests` | From changed files to a snapshot |
| `cleanup` | Snapshot expiry and orphan removal |
| `tables` | What the writer needs of a table in any catalog |
| `catalog`, `storage` | PyIceberg's catalogs, and its access to files |
| `folder_catalog` | Iceberg's file-system catalog, which PyIceberg lacks |
"""
