"""The Spark behind a `spark-submit`: where it lies, its version, and its own settings."""

import contextlib
import importlib.metadata
import os
import re
import sysconfig
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.spark.launchers.dependencies import PACKAGE, find_program

OLDEST = (3, 5)
_PACKAGED_HOME = Path("/usr/lib/spark")  # on EMR and Dataproc, whose spark-submit is a wrapper
_ESCAPES = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}


@dataclass(frozen=True)
class Installation:
    """A Spark on this machine."""

    program: str
    home: Path

    @classmethod
    def find(cls, name: str = "spark-submit") -> Self:
        program = find_program(name)
        prefix = Path(program).resolve().parents[1]
        homes = [prefix, *prefix.glob("lib/python*/*-packages/pyspark"), _PACKAGED_HOME]
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            homes.append(
                Path(str(importlib.metadata.distribution("pyspark").locate_file("pyspark")))
            )
        if chosen := os.environ.get("SPARK_HOME"):
            homes = [Path(chosen)]
        if home := next(filter(_core_jar, homes), None):
            return cls(program, home)
        raise ConfigurationError(
            f"Found {program}, but no Spark in {homes[0]}. Set SPARK_HOME to the folder that has "
            "Spark's jars."
        )

    @cached_property
    def version(self) -> tuple[int, int]:
        major, minor = re.findall(r"\d+", _core_jar(self.home).split("-")[2])[:2]
        return int(major), int(minor)

    @property
    def minor(self) -> str:
        """Its version as text, such as "4.1"."""
        return "{}.{}".format(*self.version)

    @property
    def is_ours(self) -> bool:
        """Whether Python imports this very Spark, and this package, from its own environment."""
        place = sysconfig.get_path("purelib")
        ours = list(importlib.metadata.distributions(name=PACKAGE.name, path=[place]))
        return bool(ours) and self.home == Path(place, "pyspark").resolve() and not mixed_pyspark()

    @cached_property
    def defaults(self) -> dict[str, str]:
        """The settings in its spark-defaults.conf, which is a Java properties file."""
        file = Path(os.environ.get("SPARK_CONF_DIR") or self.home / "conf", "spark-defaults.conf")
        text = file.read_text(errors="replace") if file.is_file() else ""
        entry = r"(?m)^[ \t]*(spark\.[^\s=:]+)[ \t]*[=:]?[ \t]*((?:\\\r?\n|\\.|[^\\\r\n])*)"
        return {key: _unescaped(value).strip() for key, value in re.findall(entry, text)}

    def check(self) -> None:
        if self.version < OLDEST:
            raise ConfigurationError(
                f"{self.program} is Spark {self.minor}, and jobs need 3.5 or later. Put a newer "
                "one first on PATH, or name it in SPARK_HOME."
            )


def mixed_pyspark() -> str | None:
    """`pyspark` and `pyspark-client` write the same folder. If they differ, this says how."""
    versions = {}
    for name in ("pyspark", "pyspark-client"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    if len(set(versions.values())) < 2:
        return None
    client = versions["pyspark-client"]  # the one that Airflow's constraints pin
    return (
        f"Found pyspark {versions['pyspark']} and pyspark-client {client}. Both write the same "
        "folder, so they must be one version. Run: pip install --force-reinstall --no-deps "
        f"pyspark=={client} pyspark-client=={client}"
    )


def _core_jar(home: Path) -> str:
    """A file name such as spark-core_2.13-4.1.3.jar. Empty if no Spark is there."""
    return next((jar.name for jar in home.glob("jars/spark-core_*.jar")), "")


def _unescaped(value: str) -> str:
    def plain(escape: re.Match[str]) -> str:
        unit, character = escape.groups()
        return chr(int(unit, 16)) if unit else _ESCAPES.get(character, character or "")

    return re.sub(r"\\(?:\r?\n[ \t]*|u([0-9a-fA-F]{4})|(.))", plain, value)
