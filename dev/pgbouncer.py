"""A throwaway PgBouncer on loopback, in front of a throwaway server."""

import contextlib
from collections.abc import Iterator

from dev import tools
from dev.postgres import USER, Server
from dev.process import Guarded, free_port, listening


@contextlib.contextmanager
def pgbouncer(server: Server, **settings: object) -> Iterator[str]:
    """Yield its URI, to which the name of any of the server's databases can be appended."""
    port = free_port()
    settings = {
        "listen_addr": "127.0.0.1",
        "listen_port": port,
        "unix_socket_dir": "",
        "auth_type": "any",
    } | settings
    lines = ["[databases]", f"* = host=127.0.0.1 port={server.port} user=postgres", "[pgbouncer]"]
    lines += [f"{name} = {value}" for name, value in settings.items()]
    config = server.folder / f"pgbouncer-{port}.ini"
    config.write_text("\n".join([*lines, ""]))
    process = Guarded([tools.pgbouncer(), config], config.with_suffix(".log"), user=USER)
    with contextlib.closing(process):
        process.wait_for(lambda: listening(port), "PgBouncer")
        yield f"postgres://postgres@127.0.0.1:{port}/"
