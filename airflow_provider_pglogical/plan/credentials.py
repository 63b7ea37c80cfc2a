"""How a running job gets newer credentials from the task that started it.

Tokens expire and passwords rotate, and only the task can ask Airflow. A Spark node whose login is
refused leaves a request in the job's folder, and the task answers there. A continuous job also gets
all its secrets anew with its instructions. Both are encrypted with a key that travels with the
job's first secrets, and is never stored.
"""

import json
import logging
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

from cryptography.fernet import Fernet

from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.threads import meanwhile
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

    def encrypt(self, data: bytes) -> bytes:
        return Fernet(self.key).encrypt(data)

    def decrypt(self, token: bytes | str) -> bytes:
        return Fernet(self.key).decrypt(token)

    # On Spark's nodes

    def login(self, store: Store, conn_id: str, first: dict[str, Any]) -> dict[str, Any]:
        """The newest login that the task has given."""
        if (answer := store.get(f"{self.folder}/{_ANSWER}")) is None:
            return first
        logins: _Logins = json.loads(self.decrypt(answer))
        return logins[conn_id]

    def ask(self, store: Store) -> None:
        """Wait until the task has looked the logins up again, or seems to be gone."""
        answer = f"{self.folder}/{_ANSWER}"
        before = store.get(answer)
        store.put(f"{self.folder}/{_REQUEST}", uuid.uuid4().bytes)
        wait_until(lambda: store.get(answer) != before, _PATIENCE_SECONDS)

    # In the task

    def answering(
        self, store: Store, logins: Callable[[], _Logins]
    ) -> AbstractContextManager[None]:
        """Answer each request with `logins`, while the block lasts."""
        answered = None

        def answer() -> None:
            nonlocal answered
            try:
                if (request := store.get(f"{self.folder}/{_REQUEST}")) != answered:
                    logger.info("The job's login was refused, so it is given a new one")
                    store.put(
                        f"{self.folder}/{_ANSWER}", self.encrypt(json.dumps(logins()).encode())
                    )
                    answered = request
            except Exception as error:
                logger.warning("Could not renew the job's logins: %s", error)

        return meanwhile(answer, every=_POLL_SECONDS, join=10)
