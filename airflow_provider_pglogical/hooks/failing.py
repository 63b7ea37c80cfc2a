"""Our errors, in Airflow's terms."""

from collections.abc import Iterator
from contextlib import contextmanager

from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_pglogical.errors import PglogicalError, TransientError


@contextmanager
def failing_for_good() -> Iterator[None]:
    """Skip the task's retries for what a retry cannot mend."""
    try:
        yield
    except TransientError:
        raise
    except PglogicalError as error:
        raise AirflowFailException(str(error)) from None
