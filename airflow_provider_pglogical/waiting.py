"""Polling, with a deadline."""

from collections.abc import Callable

import tenacity


def wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    """Whether the condition came true within this many seconds. Its errors are not retried."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_not_result(bool),
        wait=tenacity.wait_exponential(multiplier=0.01, max=0.5),
        stop=tenacity.stop_after_delay(timeout),
        retry_error_callback=lambda _: False,
    )(condition)
