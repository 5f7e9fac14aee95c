import pytest

from ringway.bench.processes import scratch_folder

pytest.register_assert_rewrite("bench.command")


@pytest.fixture(autouse=True)
def _no_spdk_and_no_waiting(monkeypatch):
    monkeypatch.delenv("SPDK_VHOST", raising=False)
    monkeypatch.delenv("SPDK_NVMF_TGT", raising=False)
    monkeypatch.setattr("ringway.bench.host.BUSY_SAMPLE_SECONDS", 0)


@pytest.fixture
def folder():
    """On a drive, which tmp_path may not be."""
    with scratch_folder("/var/tmp") as made:
        yield made
