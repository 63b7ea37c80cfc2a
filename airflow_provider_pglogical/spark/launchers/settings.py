"""The settings that a job is submitted with."""

import re
from collections.abc import Mapping
from pathlib import Path

from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.secret_keys import SPARK_REDACTION
from airflow_provider_pglogical.config.sinks.sink import Sink, SparkRequirements
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.plan.job_specs import SECRETS_CONF
from airflow_provider_pglogical.spark.launchers.dependencies import EXTENSIONS

PACKAGES, PY_FILES, REDACTION = (
    "spark.jars.packages",
    "spark.submit.pyFiles",
    "spark.redaction.regex",
)
_LISTS = (EXTENSIONS, PACKAGES, PY_FILES, "spark.jars")
_JAVA_VARIABLES = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS", "SPARK_SUBMIT_OPTS")
_OPTION_FILES = ("@", "-XX:VMOptionsFile=", "-XX:Flags=")
USUAL = {
    "spark.log.level": "WARN",
    "spark.ui.showConsoleProgress": "false",
    REDACTION: f"{SPARK_REDACTION}|{SECRETS_CONF}",
}


def of_sink(pipeline: Pipeline, sink: Sink | None, spark_version: str) -> dict[str, str]:
    """The JARs and extensions of a sink's jobs. Raises if it must have JARs that do not exist."""
    needs = sink.spark_requirements(spark_version) if sink else SparkRequirements()
    if not pipeline.spark.default_packages:
        return needs.conf
    if sink and needs.no_packages:
        if sink.can_do_without_jars(pipeline.entries):
            return {}
        raise ConfigurationError(needs.no_packages)
    return needs.conf | {PACKAGES: ",".join(needs.packages)}


def of_user(pipeline: Pipeline) -> dict[str, str]:
    options = pipeline.spark
    lists = {PACKAGES: ",".join(options.packages), "spark.jars": ",".join(options.jars)}
    return merged(options.conf, lists)


def merged(*layers: Mapping[str, str]) -> dict[str, str]:
    """A later layer wins. But lists have the items of all, and all that any hides is hidden."""
    conf = {key: value for layer in layers for key, value in layer.items()}
    for key in conf.keys() & _LISTS:
        items = (item.strip() for layer in layers for item in layer.get(key, "").split(","))
        conf[key] = ",".join(dict.fromkeys(filter(None, items)))
    if len(patterns := [layer[REDACTION] for layer in layers if layer.get(REDACTION)]) > 1:
        conf[REDACTION] = "|".join(f"(?:{pattern})" for pattern in patterns)
    return {key: value for key, value in conf.items() if value or key not in _LISTS}


def names_a_collector(conf: Mapping[str, str], environment: Mapping[str, str]) -> bool:
    """Whether the driver's JVM is told a garbage collector, or a file that may name one."""
    texts = [conf.get(f"spark.driver.{kind}JavaOptions", "") for kind in ("extra", "default")]
    texts += [environment.get(name, "") for name in _JAVA_VARIABLES]
    options = (option.strip("\"'") for text in texts for option in text.split())
    return any(
        option.startswith(_OPTION_FILES)
        or (option.startswith("-XX:+Use") and option.endswith("GC"))
        for option in options
    )


def write_properties(file: Path, conf: Mapping[str, str]) -> None:
    file.write_text("".join(f"{_escaped(k)}={_escaped(v)}\n" for k, v in conf.items()))


def _escaped(text: str) -> str:
    """For a Java properties file, in which all but plain characters go as UTF-16 units."""

    def units(match: re.Match[str]) -> str:
        return "\\u" + match[0].encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")

    return re.sub(r"[^A-Za-z0-9_.,/+*@{}\"-]", units, text)
