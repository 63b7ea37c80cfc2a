"""Find the programs that development needs, install those that are missing, and run a command."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from airflow_provider_pglogical.config.sinks.iceberg import IcebergSink
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.spark.launchers import dependencies
from airflow_provider_pglogical.spark.launchers.installation import Installation

ROOT = os.geteuid() == 0
# PostgreSQL does not run as root, so root's tools must lie where another user can read them.
CACHE = Path("/var/cache" if ROOT else Path.home() / ".cache", "airflow-provider-pglogical")
# The slow tests' other reader and writer of Delta tables, for the Spark of requirements-dev.txt.
DELTA_SPARK = "io.delta:delta-spark_4.1_2.13:4.4.1"


def apt(*packages: str) -> bool:
    if not (ROOT and shutil.which("apt-get")):
        return False
    print("Installing", *packages, file=sys.stderr)
    environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    commands = ["update"], ["install", "-y", "--no-install-recommends", *packages]
    results = [
        subprocess.run(["apt-get", "-qq", *command], env=environment, stdout=subprocess.DEVNULL)
        for command in commands
    ]
    return results[-1].returncode == 0


def conda(package: str, version: int | str | None = None) -> Path:
    """The prefix of a conda-forge package, installed on first use."""
    prefix = CACHE / (f"{package}-{version}" if version else package)
    if not (prefix / ".ready").exists():
        program = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
        wanted = f"{package}={version}" if version else package
        if program is None:
            sys.exit(f"{wanted} is needed. Install it, or install micromamba and run this again.")
        print("Installing", wanted, "from conda-forge", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run([program, "create", "-qy", "-p", prefix, *channel, wanted], check=True)
        (prefix / ".ready").touch()
    return prefix


def ensure_java() -> None:
    try:
        dependencies.check_java()
    except ConfigurationError:
        installed = apt("openjdk-17-jre-headless") and Path("/usr/lib/jvm").glob("java-17-openjdk*")
        home = next(installed) if installed else conda("openjdk", 17) / "lib/jvm"
        os.environ["JAVA_HOME"] = str(home)


def postgres_bin(version: int | str | None = None) -> Path:
    """The folder of PostgreSQL's programs: this major version's, or else the machine's own."""

    def installed() -> Path | None:
        folders = sorted(Path("/usr/lib/postgresql").glob(f"{version or '*'}/bin"), reverse=True)
        if version is None and shutil.which("pg_config"):
            folders.insert(0, Path(_output("pg_config", "--bindir")))
        return next((folder for folder in folders if (folder / "initdb").exists()), None)

    found = installed() or (version is None and apt("postgresql") and installed())
    return found or conda("postgresql", version or 17) / "bin"


def pglogical_bin() -> Path:
    """A PostgreSQL that has the pglogical extension."""
    folder = postgres_bin()
    major = _output(folder / "postgres", "--version").split()[2].split(".")[0]
    package, own = f"postgresql-{major}-pglogical", CACHE / f"pglogical-{major}"
    library = Path(_output(folder / "pg_config", "--pkglibdir"), "pglogical_output.so")
    if library.exists() or (apt(package) and library.exists()):
        return folder
    if not own.exists():
        if not (shutil.which("apt-get") and folder.is_relative_to("/usr/lib/postgresql")):
            sys.exit(f"pglogical 2 is needed for the PostgreSQL in {folder}. On Debian: {package}")
        _unpack_beside_copy(package, major, own)
    return own / folder.relative_to("/")


def _unpack_beside_copy(package: str, major: str, target: Path) -> None:
    """Without root, the extension goes into a private copy of Debian's PostgreSQL."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        tree = Path(scratch, "tree")
        if subprocess.run(["apt-get", "download", "-qq", package], cwd=scratch).returncode:
            sys.exit(f"Could not download {package}. Run: sudo apt-get install {package}")
        for part in ("lib", "share"):
            path = f"usr/{part}/postgresql/{major}"
            shutil.copytree(f"/{path}", tree / path, ignore_dangling_symlinks=True)
        subprocess.run(["dpkg", "-x", next(Path(scratch).glob("*.deb")), tree], check=True)
        tree.rename(target)


def ensure_extension(programs: Path, name: str) -> None:
    """Debian's package of this extension, for the PostgreSQL in `programs`."""
    major = _output(programs / "postgres", "--version").split()[2].split(".")[0]
    folder = Path(_output(programs / "pg_config", "--sharedir"), "extension")
    if not (any(folder.glob(f"*{name}.control")) or apt(f"postgresql-{major}-{name}")):
        sys.exit(f"The extension {name} is needed. On Debian: postgresql-{major}-{name}")


def pgbouncer() -> str:
    def installed() -> str | None:
        return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")

    if not (program := installed() or (apt("pgbouncer") and installed())):
        sys.exit("pgbouncer is needed on PATH. On Debian: sudo apt-get install pgbouncer")
    return program


def ensure_locale_sources() -> None:
    if not (Path("/usr/share/i18n/locales/ja_JP").exists() or apt("locales")):
        sys.exit("The sources of locales are needed. On Debian: sudo apt-get install locales")


def ensure_chromium() -> None:
    if not (shutil.which("chromium") or apt("chromium")):
        sys.exit("chromium is needed on PATH. On Debian: sudo apt-get install chromium")


def ensure_jars(sink: Sink) -> None:
    ensure_packages(sink.spark_requirements(Installation.find().minor).packages)


def ensure_packages(coordinates: Sequence[str]) -> None:
    """Have Spark resolve these JARs. If it cannot, Maven does: Spark looks in its cache too."""
    cached = Path.home().glob(".ivy2*/jars/*.jar")
    names = {"{}_{}-{}.jar".format(*each.split(":")) for each in coordinates}
    if names <= {jar.name for jar in cached}:
        return
    print("Fetching", *coordinates, file=sys.stderr)
    with tempfile.NamedTemporaryFile(suffix=".py") as nothing:
        submit = [dependencies.find_program("spark-submit"), "--packages", ",".join(coordinates)]
        submit += ["--conf", f"{dependencies.IVY_SETTINGS}={dependencies.OUR_IVY_SETTINGS}"]
        if not subprocess.run([*submit, nothing.name], capture_output=True).returncode:
            return
    if not shutil.which("mvn"):
        sys.exit(
            f"Spark could not fetch {coordinates}. Install Maven, with your mirror's settings."
        )
    for each in coordinates:
        subprocess.run(["mvn", "-q", "dependency:get", f"-Dartifact={each}"], check=True)


def _output(*command: Path | str) -> str:
    return subprocess.check_output(command, text=True).strip()


def ensure_all_jars() -> None:
    ensure_jars(
        IcebergSink(warehouse="s3://lake", catalog={"type": "jdbc", "uri": "jdbc:postgresql:"})
    )
    ensure_packages([DELTA_SPARK])


EXTRAS: dict[str, Callable[[], object]] = {
    "pglogical": pglogical_bin,
    "jars": ensure_all_jars,
    "chromium": ensure_chromium,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--with", dest="extras", action="append", choices=EXTRAS)
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    ensure_java()
    ensure_jars(IcebergSink(warehouse="/lake"))
    postgres_bin()
    for extra in args.extras or ():
        EXTRAS[extra]()
    os.execvp(args.command[0], args.command)


if __name__ == "__main__":
    main()
