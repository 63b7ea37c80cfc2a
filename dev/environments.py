"""Software that slow tests need beside the development environment. Each is installed once."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from airflow_provider_pglogical.config import serialization
from dev import tools

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).parent / "uv"
MOTO, AZURITE = "moto[server]==5.2.7", "azurite@3.35.0"
# They would slow every start of Airflow, and the package must work without them.
PROVIDERS = {"amazon": "9.39.0", "cncf-kubernetes": "12.0.0", "openlineage": "2.20.3"}
# The oldest Airflow that the package allows. It runs no task with the newest Cadwyn and FastAPI,
# both of which its whole constraints pin.
OLDEST_AIRFLOW = ("apache-airflow==3.2.1", "cadwyn==7.0.0", "fastapi==0.136.3")
ON_EXECUTORS = (
    "numpy",
    "pandas",
    "pyarrow",
    "obstore",
    "psycopg",
    "psycopg-binary",
    "cryptography",
    "pydantic",
    "tenacity",
    "mmh3",
    "pyroaring",
    "filelock",
)


def python(minor: str | None = None) -> Path:
    """An interpreter of this version, such as "3.12". By default, this one."""
    if minor in (None, "{}.{}".format(*sys.version_info)):
        return Path(sys.executable)
    return tools.conda("python", minor) / "bin/python"


def pip_install(*arguments: object) -> None:
    command = [UV, "pip", "install", "-q", "--system-certs", *arguments]
    subprocess.run(list(map(str, command)), check=True, timeout=1800)


def virtualenv(*requirements: str) -> Path:
    """The home of a Python that has only these packages, and what they depend on."""

    def install(home: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
        pip_install("--python", home / "bin/python", *requirements)

    return _once("python", requirements, install)


def oldest_airflow() -> Path:
    """The folder of programs of the oldest Airflow, under its pins, with this checkout's code."""
    pins = (ROOT / "tests/pins/airflow-3.2.txt").read_text().splitlines()
    wanted = [*OLDEST_AIRFLOW, *(pin for pin in pins if pin[0] != "#"), "pyspark==4.1.1"]
    return virtualenv("--compile-bytecode", *wanted, f"--editable={ROOT}") / "bin"


def executor_python(*more: str) -> Path:
    """A Python with what executors need, and with these packages."""
    needed = [f"{name}=={version(name)}" for name in ON_EXECUTORS]
    return virtualenv(*needed, *more) / "bin/python"


def with_providers() -> dict[str, str]:
    """The variables under which `airflow` has the optional providers too."""
    wanted = [f"apache-airflow-providers-{name}=={pin}" for name, pin in PROVIDERS.items()]

    def install(folder: Path) -> None:
        pip_install("--target", folder, "--constraint", ROOT / "requirements-dev.txt", *wanted)

    return {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, _once("providers", wanted, install)]))}


def azurite() -> Path:
    """The program that serves Azurite's blobs."""

    def install(folder: Path) -> None:
        command = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder, AZURITE]
        subprocess.run(list(map(str, command)), check=True, timeout=1800)

    return _once("azurite", AZURITE, install) / "node_modules/.bin/azurite-blob"


def jars_of(pom: Path) -> Path:
    """A folder with the JARs that a POM depends on."""

    def install(folder: Path) -> None:
        goal = ["dependency:copy-dependencies", f"-DoutputDirectory={folder}"]
        subprocess.run(["mvn", "-q", "-f", str(pom), *goal], check=True, timeout=1800)

    return _once("jars", pom.read_text(), install)


def _once(kind: str, contents: object, install: Callable[[Path], None]) -> Path:
    folder = tools.CACHE / f"{kind}-{serialization.digest(contents)}"
    if not (folder / ".ready").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        install(folder)
        (folder / ".ready").touch()
    return folder
