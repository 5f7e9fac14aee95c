import pytest

pytest.register_assert_rewrite("guest.rig")
