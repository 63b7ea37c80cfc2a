"""How a running job gets newer database logins from the task that started it.

Tokens expire and passwords rotate, and only the task can ask Airflow. A Spark node whose login is
refused leaves a request in the job's folder, and the task answers there. The answer is encrypted
with a key that travels with the job's secrets, and is never stored.
"""

import contextlib
import json
import logging
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from cryptography.fernet import Fernet

from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.waiting import wait_until

logger = logging.getLogger(__name__)

_Logins = dict[str, dict[str, Any]]  # libpq's parameters, by conn_id
_REQUEST, _ANSWER = "login-request", "logins"
_POLL_SECONDS, _PATIENCE_SECONDS = 1, 60


@dataclass(frozen=True, repr=False)
class CredentialRefresh:
    """The folder and the key through which one job asks its task for logins."""

    log_uri: str
    folder: str
    key: str

    @classmethod
    def new(cls, log_uri: str, folder: str) -> Self:
        return cls(log_uri, folder, Fernet.generate_key().decode())

    # On Spark's nodes

    def login(self, store: Store, conn_id: str, first: dict[str, Any]) -> dict[str, Any]:
        """The newest login that the task has given."""
        if (answer := store.get(f"{self.folder}/{_ANSWER}")) is None:
            return first
        logins: _Logins = json.loads(Fernet(self.key).decrypt(answer))
        return logins[conn_id]

    def ask(self, store: Store) -> None:
        """Wait until the task has looked the logins up again, or seems to be gone."""
        answer = f"{self.folder}/{_ANSWER}"
        before = store.get(answer)
        store.put(f"{self.folder}/{_REQUEST}", uuid.uuid4().bytes)
        wait_until(lambda: store.get(answer) != before, _PATIENCE_SECONDS)

    # In the task

    @contextlib.contextmanager
    def answering(self, store: Store, logins: Callable[[], _Logins]) -> Iterator[None]:
        done = threading.Event()

        def serve() -> None:
            answered = None
            while not done.wait(_POLL_SECONDS):
                try:
                    if (request := store.get(f"{self.folder}/{_REQUEST}")) != answered:
                        logger.info("The job's login was refused, so it is given a new one")
                        answer = Fernet(self.key).encrypt(json.dumps(logins()).encode())
                        store.put(f"{self.folder}/{_ANSWER}", answer)
                        answered = request
                except Exception as error:
                    logger.warning("Could not renew the job's logins: %s", error)

        server = threading.Thread(target=serve, daemon=True)
        server.start()
        try:
            yield
        finally:
            done.set()
            server.join(10)
