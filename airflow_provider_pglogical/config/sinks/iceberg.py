"""An Iceberg sink, as the user declares it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.secret_keys import is_secret
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks import iceberg_properties as known
from airflow_provider_pglogical.config.sinks.lake import LakeSink, escaped
from airflow_provider_pglogical.config.sinks.sink import Sink, SparkRequirements
from airflow_provider_pglogical.config.validation import (
    checked_location,
    checked_uri,
    require,
    require_trimmed,
)

VERSION = "1.12.0"
_RUNTIMES = {"3.5": "3.5_2.12", "4.0": "4.0_2.13", "4.1": "4.1_2.13"}  # by Spark's version
POSTGRES_JDBC = "org.postgresql:postgresql:42.7.15"
_EXTENSIONS = "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"
# By the name of Iceberg's bundle for a cloud: how the keys, and the values, that need it begin.
_CLOUD_KEYS = {
    "aws": ("s3.", "glue.", "dynamodb.", "client.assume-role.", "rest.sigv4", "rest.signing-"),
    "gcp": ("gcs.", "gcp."),
    "azure": ("adls.", "azure."),
}
_CLOUD_VALUES = {
    "aws": ("s3://", "s3a://", "org.apache.iceberg.aws.", "software.amazon."),
    "gcp": ("gs://", "org.apache.iceberg.gcp."),
    "azure": ("abfs://", "abfss://", "org.apache.iceberg.azure."),
}


@dataclass(frozen=True, kw_only=True)
class IcebergSink(LakeSink):
    """Apache Iceberg tables, one for each source table.

    :param warehouse: Where the tables lie. With no ``catalog``, it must be a local path, and
        becomes a file-system catalog.
    :param catalog: Iceberg's catalog properties, such as ``{"type": "rest", "uri": ...}``.
        Secrets are refused here: they go in ``conn_id``. Sinks that are to share a JDBC catalog
        give the same ``catalog-name``, which by default is the sink's ``name``.
    :param conn_id: An Airflow connection with the catalog's secrets: a ``postgres`` connection's
        login for a JDBC catalog, an ``aws`` connection's keys, or any other connection's extra as
        more properties.
    :param name: Tells it from the pipeline's other sinks, in task ids, assets and metrics.
    :param mode: ``"mirror"`` keeps each table equal to the source. ``"changelog"`` keeps a table
        ``<name>_changes`` with one row per change, and ``"history"`` a table ``<name>_history``
        with each version of each row.
    :param metadata: Give a mirror's rows their last change, and when that was written.
    :param deletes: With ``"soft"``, a mirror has metadata, and keeps deleted rows, marked as such.
    :param tables: Those of the pipeline's tables that it takes: names, patterns, or ``Table(...)``
        with options of its own. By default, all.
    :param namespace: The one schema that its tables go in. By default, each keeps its own.
    :param writer: ``"arrow"`` has Spark's Python workers write the files, and needs no JAR.
        ``"spark"`` goes through Spark SQL and Iceberg's JAR. ``"auto"`` takes the first wherever
        it can. Either carries on from the other's tables.
    """

    warehouse: str | None = None
    catalog: Mapping[str, str] = field(default_factory=dict)
    conn_id: str | None = None
    name: str = "iceberg"
    writer: Literal["auto", "arrow", "spark"] = "auto"
    kind: str = field(default="iceberg", init=False, repr=False)

    def __post_init__(self) -> None:
        if self.warehouse is not None:
            object.__setattr__(self, "warehouse", checked_location("warehouse", self.warehouse))
        super().__post_init__()
        require(
            "uri" not in self.catalog or not self.file_system,
            "The catalog has a uri but no type. Add one, as in {'type': 'rest', 'uri': ...}.",
        )
        require(
            re.fullmatch(r"[\w-]+", self.catalog_name),
            f"The catalog-name is {self.catalog_name!r}, but may only have letters, digits, _, -.",
        )
        for key, value in self.catalog.items():
            require(
                not is_secret(key) and "password=" not in value.lower(),
                f"The catalog property {key!r} holds a secret, which a DAG must not. Put it in "
                "the extra of an Airflow connection, and pass that as IcebergSink(conn_id=...).",
            )
        if given := self.catalog.get("warehouse"):
            warehouse = checked_location("The catalog's warehouse", given)
            object.__setattr__(self, "catalog", {**self.catalog, "warehouse": warehouse})
        for key, value in self.catalog.items():
            if key.endswith(("uri", "endpoint")):
                require_trimmed(f"The catalog's {key}", value)
        if self.file_system:
            where = self.properties.get("warehouse")
            require(where, "IcebergSink needs a warehouse, or a catalog with a type.")
            require(
                local_path(checked_uri("warehouse", where)),
                f"The warehouse {where} has no catalog, and Iceberg's file-system catalog is safe "
                "on local paths only. Add one: IcebergSink(catalog={'type': 'rest', 'uri': ...}).",
            )
        require(
            not (self.writer == "arrow" and self.needs_sql),
            f"The Arrow writer cannot write it, since {self.needs_sql}. "
            "Use IcebergSink(writer='auto') or writer='spark'.",
        )

    @property
    def properties(self) -> dict[str, str]:
        """The catalog's properties, as Iceberg is given them."""
        chosen = "type" in self.catalog or "catalog-impl" in self.catalog
        defaults = {} if chosen else {"type": "hadoop"}
        warehouse = {"warehouse": self.warehouse} if self.warehouse else {}
        return defaults | warehouse | {**self.catalog}

    @property
    def clouds(self) -> set[str]:
        """The clouds whose storage or catalog its properties point to: aws, gcp, azure."""
        properties = self.properties
        by_type = {"aws"} if self.catalog_type == "glue" else set()
        return by_type | {
            cloud
            for cloud in _CLOUD_KEYS
            for key, value in properties.items()
            if key.startswith(_CLOUD_KEYS[cloud]) or value.startswith(_CLOUD_VALUES[cloud])
        }

    @property
    def catalog_name(self) -> str:
        """A JDBC catalog stores this with each table, and shows only the tables that have it."""
        return self.catalog.get("catalog-name", self.name)

    @property
    def catalog_type(self) -> str | None:
        """Such as "rest". None for a class of the user's own."""
        return known.catalog_type(self.properties)

    @property
    def file_system(self) -> bool:
        """Whether its catalog is the warehouse's folders themselves."""
        implementation = self.properties.get("catalog-impl", "")
        return self.catalog_type == "hadoop" or implementation.endswith(".HadoopCatalog")

    @property
    def needs_sql(self) -> str | None:
        """Why its declaration leaves it to the SQL writer, if it does."""
        if self.writer == "spark":
            return "it has writer='spark'"
        return known.catalog_obstacle(self.properties)

    def table_name(self, wanted: TableName) -> TableName:
        lenient = self.properties.get("glue.skip-name-validation", "").lower() == "true"
        if self.catalog_type == "glue" and not lenient:
            return TableName(*(escaped("[^A-Za-z0-9_]", part).lower() for part in wanted))
        return super().table_name(wanted)

    def fitted_comment(self, text: str, *, of_column: bool) -> str:
        if self.catalog_type != "glue":
            return text
        # Glue refuses the whole commit for a control character, or for more bytes than these.
        line = re.sub(r"[\x00-\x1f\ufffe\uffff]+", " ", text)
        return line.encode()[: 255 if of_column else 2048].decode(errors="ignore")

    @property
    def location(self) -> str | None:
        return self.properties.get("warehouse")

    @property
    def address(self) -> object:
        return sorted(self.properties.items())

    def catalog_entry(self, table: TableName) -> tuple[str, str] | None:
        if self.file_system:
            return None
        properties = self.properties
        if self.catalog_type == "glue":
            region, account = (properties.get(key, "") for key in ("client.region", "glue.id"))
            return f"arn:aws:glue:{region}:{account}", "/".join(["table", *table])
        uri = properties.get("uri", self.name).removeprefix("jdbc:").partition("?")[0]
        return uri.partition(",")[0].replace("thrift://", "hive://"), ".".join(table)

    def shares_folders_with(self, other: Sink) -> bool:
        # Two file-system catalogs in one folder are one catalog.
        one_catalog = self.file_system and getattr(other, "file_system", False)
        if isinstance(other, IcebergSink) and self.address == other.address:
            one_catalog |= self.catalog_type != "jdbc" or self.catalog_name == other.catalog_name
        return super().shares_folders_with(other) and not one_catalog

    def secret_properties(self, of_connection: Callable[[str], dict[str, str]]) -> dict[str, str]:
        return of_connection(self.conn_id) if self.conn_id else {}

    def can_do_without_jars(self, tables: Sequence[Table]) -> bool:
        return not (self.needs_sql or any(known.table_obstacle(t.properties) for t in tables))

    def spark_requirements(self, spark_version: str) -> SparkRequirements:
        if self.writer == "arrow":
            return SparkRequirements()
        conf = {"spark.sql.extensions": _EXTENSIONS}
        if spark_version not in _RUNTIMES:
            reason = self.needs_sql or "a table has properties that only that one obeys"
            return SparkRequirements(conf=conf, no_packages=self.lacks_jar(reason, spark_version))
        bundles = (f"{cloud}-bundle" for cloud in sorted(self.clouds))
        artifacts = (f"spark-runtime-{_RUNTIMES[spark_version]}", *bundles)
        packages = [f"org.apache.iceberg:iceberg-{artifact}:{VERSION}" for artifact in artifacts]
        if self.properties.get("uri", "").startswith("jdbc:postgresql:"):
            packages.append(POSTGRES_JDBC)
        return SparkRequirements(packages, conf)

    def lacks_jar(self, reason: str, spark_version: str) -> str:
        """What to tell a user whose Spark cannot run the SQL writer."""
        mend = "Start Spark with that JAR."
        if spark_version not in _RUNTIMES:
            mend = (
                f"Iceberg {VERSION} has none for it. Use Spark {max(_RUNTIMES)}, or name your own "
                "with SparkOptions(packages=[...], default_packages=False)."
            )
        return (
            f"Sink {self.name} needs the SQL writer, since {reason}. That needs Iceberg's JAR, "
            f"which this Spark {spark_version} lacks. {mend}"
        )
