"""The daemon's own initiator, on this host, against Linux's NVMe/TCP target in a guest."""

import errno
import hashlib
import re
import signal
import uuid

import pytest

from nvme.lab import COMPLAINT
from nvme.tcp.steps import (
    attach,
    drive,
    exercise,
    finish_load,
    serve,
    start_load,
    verify_all_sizes,
)
from ringway_vm import Guest, Machine
from support.memory import MIB
from support.nvme_tcp import NQN
from support.rig import ONE_CORE, refused
from support.waiting import wait_until

TARGET = "/sys/kernel/config/nvmet"
SUBSYSTEM = f"{TARGET}/subsystems/{NQN}"
ADDRESS, PORTS = "10.0.2.15", (4420, 4421)
IDENTITY = uuid.uuid4()

SET_UP = f"""
mount -t configfs none /sys/kernel/config; mount -t tmpfs none /mnt
busybox ip addr add {ADDRESS}/24 dev eth0; busybox ip link set eth0 up
truncate -s 8M /mnt/image; busybox losetup /dev/loop0 /mnt/image
mkdir -p {SUBSYSTEM}/namespaces/1; echo 1 >{SUBSYSTEM}/attr_allow_any_host
cd {SUBSYSTEM}/namespaces/1
echo -n /dev/loop0 >device_path; echo {IDENTITY} >device_uuid; echo 1 >enable
for port in {PORTS[0]} {PORTS[1]}; do
    mkdir {TARGET}/ports/$port; cd $_
    echo tcp >addr_trtype; echo ipv4 >addr_adrfam
    echo {ADDRESS} >addr_traddr; echo $port >addr_trsvcid
    ln -s {SUBSYSTEM} subsystems/
done
"""


class Linux:
    """The guest reaches nothing. Each of its two ports is forwarded from one of 127.0.0.1."""

    def __init__(self, guest):
        self.run, self.commands = guest.run, []
        self.run(SET_UP)
        table = guest.qmp.call("human-monitor-command", **{"command-line": "info usernet"})
        found = re.findall(r"HOST_FORWARD\] +\d+ +127\.0\.0\.1 +(\d+) +\S+ +(\d+)", table)
        outer = {int(inner): port for port, inner in found}
        self.paths = [{"traddr": "127.0.0.1", "trsvcid": outer[port]} for port in PORTS]
        self.params = self.paths[0] | {"trtype": "tcp", "subnqn": NQN}


@pytest.fixture(scope="module")
def linux():
    forwards = "".join(f",hostfwd=tcp:127.0.0.1:0-{ADDRESS}:{port}" for port in PORTS)
    network = ["-netdev", f"user,id=net,restrict=on{forwards}"]
    network += ["-device", "virtio-net-pci,netdev=net,romfile="]
    modules = ["virtio_net", "loop", "nvmet-tcp"]
    with Guest(Machine(modules=modules, qemu_arguments=network)) as guest:
        yield Linux(guest)
        assert not COMPLAINT.search(log := guest.kernel_log()), log


@pytest.fixture
def rig(linux, start_rig):
    return start_rig(*ONE_CORE)


@pytest.mark.parametrize("digests", [False, True])
def test_every_operation_and_size(rig, linux, digests):
    disk = serve(rig, linux, hdgst=digests, ddgst=digests)
    assert rig.describe("farn1")["uuid"] == str(IDENTITY)
    stored = hashlib.md5(exercise(disk)).hexdigest()
    assert stored in linux.run(f"head -c {1536 + MIB} /mnt/image | tail -c {MIB} | md5sum").stdout
    verify_all_sizes(rig, 16)
    found = drive(rig)
    assert (found["resets"], found["settle_ms"], found["in_capsule_bytes"]) == (0, 17000, 16384)


def test_discovery_refusals_and_events(rig, linux):
    offers = rig.rpc("bdev_nvme_discover", **linux.paths[0])
    assert [(each["traddr"], each["subnqn"]) for each in offers] == [(ADDRESS, NQN)]
    with refused(-errno.ENODEV, "has no subsystem"):
        attach(rig, linux, subnqn=f"{NQN}-absent")
    linux.run(f"echo 0 >{SUBSYSTEM}/attr_allow_any_host")
    with refused(-errno.EACCES, "does not allow host"):
        attach(rig, linux)
    linux.run(f"echo 1 >{SUBSYSTEM}/attr_allow_any_host")

    attach(rig, linux)
    assert rig.rpc("bdev_nvme_get_controller_health_info", name="far")["model_number"] == "Linux"
    second = f"{SUBSYSTEM}/namespaces/2"
    linux.run(f"""truncate -s 1M /mnt/second; mkdir {second}; cd $_
        echo -n /mnt/second >device_path; echo 1 >buffered_io; echo 1 >enable""")
    wait_until(lambda: "farn2" in rig.bdev_names(), "the new namespace")
    linux.run(f"echo 0 >{second}/enable")
    wait_until(lambda: rig.bdev_names() == ["farn1"], "it to go")


def test_fail_over_under_verified_load(rig, linux):
    def wait_for_writes():
        def writes():
            assert load.poll() is None
            return rig.rpc("bdev_get_iostat", name="farn1")["bdevs"][0]["num_write_ops"]

        goal = writes() + 30
        wait_until(lambda: writes() > goal, "more writes", 90)

    rig.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=2000)
    serve(rig, linux)
    attach(rig, linux, **linux.paths[1])
    load = start_load(rig, "-t 600 -q 8 -b 20k --size 640k")
    try:
        wait_for_writes()
        linux.run(f"rm {TARGET}/ports/{PORTS[0]}/subsystems/*")
        wait_until(lambda: drive(rig)["resets"], "the other path")
        wait_for_writes()
    finally:
        load.send_signal(signal.SIGTERM)
        finish_load(load)
        linux.run(f"ln -s {SUBSYSTEM} {TARGET}/ports/{PORTS[0]}/subsystems/")
    assert drive(rig)["trid"]["trsvcid"] == linux.paths[1]["trsvcid"]
