"""The temporary folder of a job's files, which may hold logins, and those that killed tasks left.

A task holds a lock on its folder, which the system releases however the task ends.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "pglogical-job-"


@contextlib.contextmanager
def job_folder() -> Iterator[Path]:
    """A new folder that only this user can read. Its name is fit for a Kubernetes object."""
    folder = Path(tempfile.gettempdir(), _PREFIX + uuid.uuid4().hex)
    folder.mkdir(mode=0o700)
    with _locked(folder, fcntl.LOCK_EX):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned() -> list[str]:
    """Delete the job folders of this user's tasks that have died, and return their names."""
    removed = []
    for folder in Path(tempfile.gettempdir()).glob(_PREFIX + "[0-9a-f]" * 32):
        with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            # An empty one may be that of a task which is about to lock it.
            if folder.stat().st_uid == os.geteuid() and any(folder.iterdir()):
                shutil.rmtree(folder)
                removed.append(folder.name)
    return removed


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
