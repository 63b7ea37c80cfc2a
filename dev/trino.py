"""A Trino server on loopback."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from dev import tools
from dev.process import Guarded, free_port

VERSION = 434
# Loading all of its fifty plugins would take most of the start.
_PLUGINS = ("iceberg", "delta-lake")


@contextlib.contextmanager
def server(folder: Path, catalogs: Mapping[str, Mapping[str, str]]) -> Iterator[int]:
    """Yields the port of a server with these catalogs, each given by its properties."""
    prefix, port = tools.conda("trino-server", VERSION), free_port()
    home = prefix / "opt/trino-server"
    (folder / "plugin").mkdir()
    for name in _PLUGINS:
        (folder / "plugin" / name).symlink_to(home / "plugin" / name)
    config = {
        "node.environment": "tests",
        "node.bind-ip": "127.0.0.1",
        "node.internal-address": "127.0.0.1",
        "http-server.http.port": str(port),
        "discovery.uri": f"http://127.0.0.1:{port}",
    }
    (folder / "etc/catalog").mkdir(parents=True)
    files = {"config": config} | {f"catalog/{name}": catalogs[name] for name in catalogs}
    for name, properties in files.items():
        lines = (f"{key}={value}\n" for key, value in properties.items())
        (folder / f"etc/{name}.properties").write_text("".join(lines))
    command = [prefix / "lib/jvm/bin/java", "-Xmx2g", "-XX:TieredStopAtLevel=1"]
    command += ["-Djdk.attach.allowAttachSelf=true", "-Dconfig=etc/config.properties"]
    command += ["-cp", f"{home}/lib/*", "io.trino.server.TrinoServer"]
    env = {"PATH": os.environ["PATH"], "TZ": "UTC", "AWS_EC2_METADATA_DISABLED": "true"}
    log = folder / "trino.log"
    with contextlib.closing(Guarded(command, log, env=env)) as process:
        process.wait_for(lambda: "SERVER STARTED" in log.read_text(), "Trino", seconds=300)
        yield port
