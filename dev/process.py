"""Servers that end with whoever started them, however that one ends."""

import contextlib
import os
import pwd
import select
import signal
import socket
import subprocess
import sys
import time

LIFETIME = 4 * 3600


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=60, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}")
        time.sleep(pause)
    return result


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Guarded:
    """Runs under a guard, which stops the server when its standard input closes."""

    def __init__(self, command, log, *, env=None, user="", stop=signal.SIGTERM):
        self.log = log
        with log.open("ab") as out:
            self._guard = subprocess.Popen(
                [sys.executable, "-P", __file__, user, str(int(stop)), *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=out,
                env=env,
                cwd=log.parent,
                start_new_session=True,
            )

    def wait_for(self, condition, what, seconds=60):
        def met():
            if self._guard.poll() is not None:
                raise RuntimeError(f"{what} ended:\n{self.log.read_text()[-3000:]}")
            return condition()

        return wait_for(met, what, seconds)

    def kill(self):
        self._guard.send_signal(signal.SIGUSR1)
        self.close()

    def close(self):
        with contextlib.suppress(BrokenPipeError):
            self._guard.stdin.write(b".")  # a forked child may hold the pipe open
            self._guard.stdin.flush()
        self._guard.wait(90)


def _guard(user, stop, *command):
    account = {"user": user, "group": pwd.getpwnam(user).pw_gid} if user else {}
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **account)

    def kill(*_):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(server.pid, signal.SIGKILL)

    signal.signal(signal.SIGUSR1, kill)
    deadline = time.monotonic() + LIFETIME
    while server.poll() is None and time.monotonic() < deadline:
        if select.select([sys.stdin], [], [], 0.2)[0]:
            break
    server.send_signal(int(stop))
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(60)
    kill()


if __name__ == "__main__":
    _guard(*sys.argv[1:])
