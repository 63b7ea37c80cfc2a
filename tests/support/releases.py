"""Earlier releases, taken from this repository's history."""

import subprocess
from pathlib import Path

from dev import environments

ROOT = Path(__file__).parents[2]
COMMITS = {"0.1.0": "2f24b23", "0.2.0": "c047315"}


def installed(release):
    """The folder of its commands, in an environment of its own."""
    package = f"airflow-provider-pglogical @ git+{ROOT.as_uri()}@{COMMITS[release]}"
    return environments.virtualenv(package) / "bin"


def files(release, path):
    """The text of each file at or below a path, by the file's name."""
    commit = COMMITS[release]
    paths = _git("ls-tree", "-r", "--name-only", commit, path).splitlines()
    return {Path(each).name: _git("show", f"{commit}:{each}") for each in paths}


def _git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True, timeout=60)
