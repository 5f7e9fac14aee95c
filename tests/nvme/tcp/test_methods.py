"""The methods and commands for NVMe/TCP."""

import errno
import json
import socket
import uuid

import pytest
from click.testing import CliRunner

from nvme.tcp.steps import attach, drive, serve, wait_state
from ringway.cli import main
from support.memory import MIB
from support.nvme_tcp import DISCOVERY_NQN, FINAL, NQN, Namespace, offer
from support.rig import INVALID_PARAMS, refused
from support.waiting import wait_until

OTHER_NQN = "nqn.2026-01.test:other"


def cli(rig, *words, status=0):
    result = CliRunner().invoke(main, ["-s", str(rig.daemon.rpc_socket), *map(str, words)])
    assert result.exit_code == status, result.output
    return result.output


def test_spdk_s_saved_call_is_taken(rig, target):
    saved = {"trtype": "TCP", "adrfam": "IPv4", "prchk_reftag": False, "prchk_guard": False}
    saved |= {"ctrlr_loss_timeout_sec": 0, "reconnect_delay_sec": 0, "fast_io_fail_timeout_sec": 0}
    saved |= {"hostnqn": "nqn.2026-01.test:me", "hdgst": False, "ddgst": False}
    saved |= {"multipath": "multipath", "fabrics_connect_timeout_us": 500000, "num_io_queues": 1024}
    assert attach(rig, target, **saved, hostaddr="127.0.0.2") == ["farn1"]
    assert {each.sock.getpeername()[0] for each in target.connections} == {"127.0.0.2"}
    assert target.hosts == {saved["hostnqn"]}
    bdev = rig.describe("farn1")
    assert bdev["uuid"] == str(uuid.UUID(bytes=target.namespaces[1].uuid))
    assert bdev["driver_specific"]["nvme"][0]["trid"]["subnqn"] == NQN
    assert drive(rig)["ctrlr_loss_timeout_sec"] == -1
    assert rig.rpc("bdev_nvme_get_controller_health_info", name="far")["temperature_celsius"] == 41
    rig.rpc("bdev_nvme_detach_controller", name="far")
    wait_until(lambda: not target.connections, "the connections to close")


def test_ipv6(rig, start_target):
    try:
        target = start_target(host="::1")
    except OSError:
        pytest.skip("this host has no IPv6 loopback address")
    serve(rig, target, traddr="[0::1]", adrfam="ipv6").verify()
    assert drive(rig)["trid"]["traddr"] == "::1"


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"traddr": "localhost"}, "in numbers"),
        ({"adrfam": "ipv6"}, "an IPv6 address"),
        ({"adrfam": "fc"}, "adrfam"),
        ({"trsvcid": "65536"}, "trsvcid"),
        ({"subnqn": None}, "subnqn"),
        ({"subnqn": DISCOVERY_NQN}, "no namespaces"),
        ({"hostnqn": "n" * 224}, "hostnqn"),
        ({"hostsvcid": "1234"}, "hostsvcid"),
        ({"ctrlr_loss_timeout_sec": 5, "fast_io_fail_timeout_sec": 6}, "cannot be more"),
        ({"multipath": "both"}, "multipath"),
        ({"other_paths": ["127.0.0.1"]}, "other_paths"),
        ({"pin_guest_memory": True}, "only for PCIe"),
        ({"psk": "key0"}, "psk"),
    ],
)
def test_bad_parameters_reach_no_target(rig, target, params, words):
    with refused(INVALID_PARAMS, words):
        attach(rig, target, **params)
    assert not target.hosts


@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ({"nqn": OTHER_NQN}, errno.ENODEV, "has no subsystem"),
        ({"connect_answer": (FINAL | 0x184, 0)}, errno.EACCES, "does not allow host"),
        ({"connect_answer": (0, 1 << 17)}, errno.ENOTSUP, "authentication"),
        ({"digests": 1}, errno.EPROTO, "does not offer the digests"),
        ({"pdu_bytes": 8}, errno.EPROTO, "limits"),
        ({"entries": 1}, errno.EPROTO, "hold no command"),
    ],
)
def test_a_target_s_refusal_is_explained(rig, start_target, settings, code, words):
    target, descriptors = start_target(**settings), rig.daemon.descriptors()
    with refused(-code, words, target.port):
        attach(rig, target, subnqn=NQN, ddgst=True)
    assert (rig.bdev_names(), rig.daemon.descriptors()) == ([], descriptors)


def test_ports_with_no_target(rig, target):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = str(unused.getsockname()[1])
        with refused(-errno.ECONNREFUSED, "cannot connect", port):
            attach(rig, target, trsvcid=port)
        unused.listen()
        with refused(-errno.ETIMEDOUT, "does not answer"):
            attach(rig, target, trsvcid=port)


def test_paths_come_and_go_under_a_vm(rig, target, start_target):
    second = start_target(target.namespaces)
    disk = serve(rig, target)
    with refused(-errno.EEXIST, "with that path"):
        attach(rig, target)
    with refused(-errno.EEXIST, "disable"):
        attach(rig, second, multipath="disable")
    with refused(INVALID_PARAMS, "choose another name"):
        attach(rig, second, subnqn=OTHER_NQN)
    with refused(-errno.EEXIST, "is bdev 'farn1'"):
        attach(rig, second, "twice")
    assert attach(rig, second, multipath="failover") == ["farn1"]
    with refused(INVALID_PARAMS, "several paths"):
        rig.rpc("bdev_nvme_detach_controller", name="far", traddr="127.0.0.1")
    rig.rpc("bdev_nvme_detach_controller", name="far", **target.params)
    wait_until(lambda: not target.connections, "the path to be left")
    disk.verify()
    assert (len(second.commands), drive(rig)["alternate_trids"]) == (2, [])
    with refused(-errno.EBUSY):
        rig.rpc("bdev_nvme_detach_controller", name="far", **second.params)


def test_bdevs_follow_the_namespaces(rig, target):
    def announce(expected):
        wait_until(lambda: any(each.event for each in target.connections), "a request for events")
        target.announce_namespaces()

        def sizes():
            return {each["name"]: each["num_blocks"] * 512 for each in rig.rpc("bdev_get_bdevs")}

        wait_until(lambda: sizes() == expected, expected)

    attach(rig, target)
    target.namespaces[1].data += bytes(MIB)
    target.namespaces[7] = Namespace(MIB)
    announce({"farn1": 5 * MIB, "farn7": MIB})
    del target.namespaces[1]
    announce({"farn7": MIB})


@pytest.fixture
def offering(target, start_target):
    second, other = start_target(target.namespaces), start_target(nqn=OTHER_NQN)
    target.offers = [
        offer(target.port, address="0.0.0.0"),
        offer(target.port, DISCOVERY_NQN, kind=3),
        offer(target.port, transport=1),
        offer("x" * 32),
        offer(other.port, OTHER_NQN),
        offer(second.port),
        offer(other.port, "nqn.2026-01.test:secret", requirements=1),
    ]
    return target, second, other


def test_discovery(rig, offering):
    target, second, other = offering
    found = rig.rpc("bdev_nvme_discover", **target.path)
    assert [(each["traddr"], int(each["trsvcid"]), each["needs_tls"]) for each in found] == [
        ("127.0.0.1", each.port, at == 3) for at, each in enumerate([target, other, second, other])
    ]

    def start():
        return rig.rpc("bdev_nvme_start_discovery", name="san", trtype="tcp", **target.path)

    other.down()
    with refused(-errno.ECONNRESET, other.port):
        start()
    assert rig.bdev_names() == []
    other.up()
    assert (start(), start()) == (["san0n1", "san1n1"], [])
    assert [each["trsvcid"] for each in drive(rig, "san0")["alternate_trids"]] == [str(second.port)]
    target.offers = [offer(target.port)] * 1025
    with refused(-errno.E2BIG, "limit is 1024"):
        start()


def test_the_commands(rig, offering):
    target, second, _ = offering
    first, other = f"127.0.0.1:{target.port}", f"127.0.0.1:{second.port}"
    assert OTHER_NQN in cli(rig, "nvme", "discover", first)
    assert "No NVMe/TCP" in cli(rig, "nvme", "paths")
    assert "farn1" in cli(rig, "nvme", "connect", "far", first, other, "--nqn", NQN, "--digests")
    assert drive(rig)["ddgst"]
    rows = [line.split() for line in cli(rig, "nvme", "paths").splitlines()[1:]]
    assert rows == [["far", first, "enabled", NQN], ["far", other, "standby", NQN]]
    cli(rig, "nvme", "disconnect", "far", other)
    assert len(json.loads(cli(rig, "nvme", "paths", "--json"))) == 1

    target.down()
    wait_state(rig, "reconnecting")
    assert "start its NVMe/TCP target" in cli(rig, "doctor", status=1)
    assert first in cli(rig, "nvme", "paths").splitlines()[-1]
    cli(rig, "nvme", "disconnect", "far")
    assert rig.bdev_names() == []
    assert "ADDRESS" in cli(rig, "nvme", "discover", "[::1", status=2)
