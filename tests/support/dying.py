"""A kill within the tests' own process."""

import contextlib
import itertools

import pytest


class Killed(BaseException):
    """No handler of errors catches it."""


@contextlib.contextmanager
def dying_at(point, *methods):
    """Of all calls to these methods, each an owner and a name, none from this one on takes place."""
    calls = itertools.count()

    def mortal(method):
        def run(*arguments, **options):
            if next(calls) >= point:
                raise Killed
            return method(*arguments, **options)

        return run

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for owner, name in methods:
            patch.setattr(owner, name, mortal(getattr(owner, name)))
        yield
