import pytest

pytest.register_assert_rewrite("luks.vault")

from luks.vault import Vault  # noqa: E402


@pytest.fixture
def vault(start_rig, tmp_path):
    return Vault(start_rig("--state-dir", tmp_path / "state"))
