import pytest


@pytest.fixture
def rig(make_rig):
    """A pipeline into Delta, on an empty database."""
    return make_rig(sinks=["delta"], compact_every=None)
