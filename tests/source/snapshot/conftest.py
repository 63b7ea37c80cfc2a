import pytest

from airflow_provider_pglogical.source.snapshot.copying import Copying


@pytest.fixture
def rig(make_rig):
    """One connection copies the ranges, and so in order."""
    return make_rig(sinks=[], snapshot_connections=1)


@pytest.fixture
def before_range(monkeypatch):
    """Have something happen, once, before the range of this number is copied."""
    actions, real = {}, Copying.copy

    def copy(self, *arguments):
        actions.pop(arguments[-1].number, lambda: None)()
        return real(self, *arguments)

    monkeypatch.setattr(Copying, "copy", copy)
    return actions.__setitem__
