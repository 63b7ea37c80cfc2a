"""A relay on loopback that counts the bytes which pass it, and can hold them up or lose them."""

import contextlib
import random
import selectors
import socket
import socketserver
import threading
from collections.abc import Iterator


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, to_port: int) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.to_port, self.port = to_port, self.server_address[1]
        self.sizes: list[int] = []  # threads can append to a list without a lock
        self.loss = 0.0  # the chance that some bytes end their connection instead of passing
        self.flowing = threading.Event()
        self.flowing.set()


class _Connection(socketserver.BaseRequestHandler):
    server: Relay

    def handle(self) -> None:
        with (
            contextlib.suppress(ConnectionError),
            socket.create_connection(("127.0.0.1", self.server.to_port)) as far,
            selectors.DefaultSelector() as selector,
        ):
            selector.register(self.request, selectors.EVENT_READ, (self.request, far))
            selector.register(far, selectors.EVENT_READ, (far, self.request))
            while True:
                for source, destination in (key.data for key, _ in selector.select()):
                    data = source.recv(1 << 20)
                    self.server.flowing.wait(600)
                    if not data or random.random() < self.server.loss:
                        return
                    self.server.sizes.append(len(data))
                    destination.sendall(data)


@contextlib.contextmanager
def relay(to_port: int) -> Iterator[Relay]:
    with Relay(to_port) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
