import pytest

from images.host import ImageHost


@pytest.fixture
def host(rig):
    return ImageHost(rig)
