"""`ringway apply` and subsystems on NVMe/TCP, against the mock target."""

from contextlib import ExitStack, closing

import pytest

from ringway.desired import load
from ringway.errors import RefusedError
from support.nvme_tcp import NQN, Target

DATA = b"precious" * 512


@pytest.fixture
def target(op):
    with ExitStack() as stack:
        yield lambda *namespaces: stack.enter_context(closing(Target(*namespaces)))


def host(*targets, more=""):
    addresses = ", ".join(f"127.0.0.1:{each.port}" for each in targets)
    bdev = f"name: san, type: nvme_tcp, nqn: '{NQN}', addresses: [{addresses}]{more}"
    return f"bdevs: [{{{bdev}}}]\ndisks: [{{name: vm0, bdev: sann1}}]"


def test_it_is_attached_dumped_and_made_anew(op, target):
    first = target()
    text = host(first, more=", data_digest: yes, fail_after_s: 30, host_nqn: 'nqn.2026-01.test:me'")
    assert op.apply(text) == ["create bdev san", "create disk vm0"]
    (controller,) = op.rpc("bdev_nvme_get_controllers")
    assert (controller["ddgst"], controller["fast_io_fail_timeout_sec"]) == (True, 30)
    dump = op.ok("dump")
    assert f'type: nvme_tcp, addresses: ["127.0.0.1:{first.port}"]' in dump
    assert op.changes(dump, "--prune") == []
    op.apply("{}", "--prune")
    op.apply(dump)
    assert op.ok("dump") == dump
    assert "create bdev san" in op.apply(dump.replace("data_digest", "header_digest"))


def test_its_paths_change_under_a_connected_vm_but_never_to_other_data(op, target):
    first, stranger = target(), target()
    second = target(first.namespaces)
    op.apply(host(first))
    guest = op.rig.connect()
    guest.write(0, DATA)
    op.refused("apply -", "cannot change bdev 'san'", stdin=host(stranger))
    assert op.apply(host(first, second)) == ["change bdev san"]
    assert op.changes(host(second, first)) == []
    assert op.apply(host(second)) == ["change bdev san"]
    first.down()
    assert guest.read(0, len(DATA)) == DATA


def test_a_target_that_is_away_is_waited_for_and_not_exchanged_unasked(op, target):
    first, stranger = target(), target()
    op.apply(host(first))
    op.daemon.stop()
    first.down()
    op.daemon.start()
    outcome = op.json("apply - --prune", host(first))
    assert (outcome["changes"], "disk 'vm0' waits" in "".join(outcome["waiting"])) == ([], True)
    for text in (host(stranger), host(first, more=", data_digest: yes")):
        assert "--repoint vm0" in op.run("apply -", text).stderr
    assert "create disk vm0" in op.apply(host(stranger), "--repoint vm0")


def test_addresses_as_people_write_them():
    def addresses(text):
        document = load(f"bdevs: [{{name: a, type: nvme_tcp, nqn: n, addresses: {text}}}]".encode())
        return next(iter(document.items.values())).settings["addresses"]

    assert addresses("'192.0.2.1, 192.0.2.2:4421 from 192.0.2.9'") == (
        "192.0.2.1:4420",
        "192.0.2.2:4421 from 192.0.2.9",
    )
    assert addresses("['2001:DB8:0::1', '[::1]:1']") == ("[2001:db8::1]:4420", "[::1]:1")
    for text in ("san.example.com", "192.0.2.1:0", "[192.0.2.1, 192.0.2.1:4420]", "[]"):
        with pytest.raises(RefusedError, match="line 1: addresses: "):
            addresses(text)
