"""Keep a step half done."""

import contextlib
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def held(step, reached, release):
    """Run the block while `step`, having set `reached`, waits for `release`."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(step)
        try:
            assert reached.wait(60)
            yield
        finally:
            release.set()
        running.result(120)
