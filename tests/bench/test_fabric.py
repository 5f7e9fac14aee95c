"""The case `fabric`, on the mock target."""

from contextlib import closing

import pytest

from bench.command import measure, needs_two_cpus, reasons
from ringway.bench.errors import BenchmarkError
from ringway.errors import RefusedError
from support.nvme_tcp import NQN, READ, Namespace, Target

pytestmark = needs_two_cpus


@pytest.fixture
def target(monkeypatch):
    def refuse(_):
        raise RefusedError("this host's kernel is left alone")

    monkeypatch.setattr("ringway.fabrics.Target.connect", refuse)
    with closing(Target({3: Namespace()})) as target:
        target.name = f"tcp://127.0.0.1:{target.port}/{NQN}"
        yield target


def test_a_subsystem_is_only_read(folder, target):
    case = measure(folder, "fabric", "--remote", target.name, "--seconds=0.1")["fabric"]
    iops, latency = case["charts"]
    assert [list(point["series"]) for point in iops["points"]] == [["ringway"]]
    assert [(point["x"], list(point["series"])) for point in latency["points"]] == [
        (kib, ["user-space fabric", "local"]) for kib in (4, 64, 1024)
    ]
    assert {(each.opcode, each.nsid) for each in target.commands} == {(READ, 3)}
    for words in "needs --destroy", "its ratio is to spdk", "kernel fabric: this host's kernel":
        assert words in reasons(case)


def test_it_says_what_it_needs(folder):
    assert "SPDK_NVMF_TGT" in reasons(measure(folder, "--rows=tcp")["fabric"])
    with pytest.raises(BenchmarkError, match="IP_ADDRESS"):
        measure(folder, "fabric", "--remote=tcp://127.0.0.1:4420")
