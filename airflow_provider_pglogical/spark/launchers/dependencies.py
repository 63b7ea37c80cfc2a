"""What a job needs beside Spark: this package, and Java."""

import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
import zipfile
from pathlib import Path

from airflow_provider_pglogical.errors import ConfigurationError

PACKAGE = Path(__file__).parents[2]
MAIN, LOCAL_MAIN = PACKAGE / "jobs" / "main.py", PACKAGE / "spark" / "local.py"
EXTENSIONS = "spark.sql.extensions"
IVY_SETTINGS, OUR_IVY_SETTINGS = (
    "spark.jars.ivySettings",
    PACKAGE / "spark" / "launchers" / "ivysettings.xml",
)


def zipped(folder: Path) -> Path:
    archive = folder / f"{PACKAGE.name}.zip"
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as out:
        for file in _sources():
            out.write(file, file.relative_to(PACKAGE.parent))
    return archive


def digest() -> str:
    """Of the code that `zipped` packs."""
    code = b"".join(file.read_bytes() for file in _sources())
    return hashlib.sha256(code).hexdigest()


def _sources() -> list[Path]:
    return sorted(PACKAGE.rglob("*.py"))


def write_code(folder: Path) -> tuple[Path, Path]:
    """Write all that a Spark elsewhere needs of this package: the script, and its archive."""
    return Path(shutil.copyfile(MAIN, folder / MAIN.name)), zipped(folder)


def find_program(name: str) -> str:
    """On PATH, or else beside this Python, whose environment need not be activated."""
    if program := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")):
        return program
    raise ConfigurationError(f"{name} is not on PATH. Install pyspark, or add Spark's bin to PATH.")


def check_java() -> None:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=str(Path(home, "bin")) if home else None)
    problem = f"There is no Java {f'in JAVA_HOME ({home})' if home else 'on PATH'}"
    if java:
        text = subprocess.run([java, "-version"], capture_output=True, text=True, timeout=60).stderr
        version = re.search(r'version "(?:1\.)?(\d+)', text)
        if version and int(version[1]) >= 17:
            return
        problem = f"{java} is Java {version[1] if version else 'of no known version'}"
    raise ConfigurationError(
        f"{problem}, and Spark needs Java 17 or 21. Install it (Debian: openjdk-17-jre-headless), "
        "and put it on PATH or in JAVA_HOME."
    )
