"""DuckDB with a lake's extension, which comes from its package and not from the network."""

import contextlib

import duckdb
import duckdb_extensions


def duckdb_with_iceberg(folder):
    return duckdb_with(folder, "avro", "iceberg")


@contextlib.contextmanager
def duckdb_with(folder, *extensions):
    with duckdb.connect(config={"extension_directory": str(folder / "duckdb")}) as duck:
        for extension in extensions:
            duckdb_extensions.import_extension(extension, con=duck)
        yield duck
