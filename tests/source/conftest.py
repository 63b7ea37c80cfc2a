import pytest

from tests.support.spark import WithoutSpark


@pytest.fixture
def make_rig(request, make_rig):
    """A sink only shows here what the log has kept, so only the slow tests start Spark for it."""

    def make(*arguments, **options):
        rig = make_rig(*arguments, **options)
        if not request.node.get_closest_marker("slow"):
            rig.launcher = WithoutSpark(rig.spark)
        return rig

    return make
