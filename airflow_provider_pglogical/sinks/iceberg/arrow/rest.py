"""PyIceberg's client of a REST catalog, with the timeouts and retries that Java's has."""

from functools import partial

from pyiceberg.catalog.rest import RestCatalog
from requests import Session
from urllib3 import Retry


class _Retry(Retry):
    def is_retry(self, method: str, status_code: int, has_retry_after: bool = False) -> bool:
        """A commit that was throttled has not happened. After other errors, it may have."""
        return status_code == 429 or super().is_retry(method, status_code, has_retry_after)


class PatientRestCatalog(RestCatalog):
    """It obeys Java's `rest.client.*` properties for those."""

    def _create_session(self) -> Session:
        session = super()._create_session()
        connect, read = (
            int(self.properties.get(f"rest.client.{kind}-timeout-ms", 60_000)) / 1000
            for kind in ("connection", "socket")
        )
        timeout = connect, read
        session.request = partial(session.request, timeout=timeout)  # type: ignore[method-assign]
        retry = _Retry(
            int(self.properties.get("rest.client.max-retries", 5)),
            connect=1,
            other=0,
            status_forcelist=(502, 503, 504),
            backoff_factor=0.5,
            raise_on_status=False,
        )
        for adapter in session.adapters.values():
            adapter.max_retries = retry  # type: ignore[attr-defined]
        return session
