"""Disks on SPDK's NVMe/TCP target."""

import os
import socket
import subprocess
import tempfile
import uuid
from contextlib import suppress

import pytest

from nvme.tcp.steps import A, attach, drive, exercise, serve, verify_all_sizes, wait_state
from ringway import Client
from ringway.errors import TransportError
from support.blk import Op
from support.memory import MIB
from support.nvme_tcp import NQN
from support.rig import CORE, CPUS
from support.waiting import wait_until

PROGRAM = os.environ.get("SPDK_NVMF_TGT")
IDENTITY = str(uuid.uuid4())

pytestmark = pytest.mark.skipif(not PROGRAM, reason="SPDK_NVMF_TGT does not name SPDK's nvmf_tgt")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


class Spdk:
    """It serves one file on two ports."""

    def __init__(self, folder):
        self.folder, self.image = folder, f"{folder}/image"
        self.paths = [{"traddr": "127.0.0.1", "trsvcid": free_port()} for _ in range(2)]
        self.params = self.paths[0] | {"trtype": "tcp", "subnqn": NQN}
        self.commands = []
        with open(self.image, "wb") as image:
            image.truncate(16 * MIB)

    def start(self):
        cpu = next((each for each in CPUS if each != CORE), CORE)
        flags = f"--no-huge -s 1024 -u --disable-cpumask-locks --num-trace-entries 0 -m [{cpu}]"
        self.process = subprocess.Popen(
            [PROGRAM, *flags.split(), "-r", f"{self.folder}/rpc"],
            env=os.environ | {"RUNTIME_DIRECTORY": self.folder},
        )

        def answers():
            with suppress(TransportError):
                return self.call("framework_wait_init")

        wait_until(answers, "SPDK's target")
        self.call("nvmf_create_transport", trtype="tcp", max_io_size=MIB)
        self.call(
            "bdev_aio_create", name="image", filename=self.image, block_size=512, uuid=IDENTITY
        )
        self.call("nvmf_create_subsystem", nqn=NQN, allow_any_host=True, ana_reporting=True)
        self.call("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": "image"})
        for path in range(2):
            self.listener("add_listener", path)

    def call(self, method, **params):
        with Client(f"{self.folder}/rpc", 30) as client:
            return client.call(method, **params)

    def listener(self, verb, path, **params):
        address = self.paths[path] | {"trtype": "tcp", "adrfam": "ipv4"}
        self.call(f"nvmf_subsystem_{verb}", nqn=NQN, listen_address=address, **params)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def spdk():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        target = Spdk(folder)
        try:
            target.start()
            yield target
        finally:
            target.kill()


@pytest.fixture
def rig(rig):
    rig.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=0)
    return rig


@pytest.mark.parametrize("digests", [False, True])
def test_every_operation_and_size(rig, spdk, digests):
    disk = serve(rig, spdk, hdgst=digests, ddgst=digests)
    assert rig.describe("farn1")["uuid"] == IDENTITY
    data = exercise(disk)
    with open(spdk.image, "rb") as image:
        assert os.pread(image.fileno(), MIB, 1536) == data
    verify_all_sizes(rig, 200)
    assert (drive(rig)["resets"], drive(rig)["settle_ms"]) == (0, 22000)


def test_discovery_and_fail_over(rig, spdk):
    assert rig.rpc("bdev_nvme_start_discovery", name="san", trtype="tcp", **spdk.paths[0]) == [
        "san0n1"
    ]
    rig.export("vm0", "san0n1")
    disk = rig.connect()
    ports = [path["trsvcid"] for path in spdk.paths]
    first = ports.index(drive(rig, "san0")["trid"]["trsvcid"])
    spdk.listener("listener_set_ana_state", first, ana_state="inaccessible")
    disk.verify()
    assert drive(rig, "san0")["trid"]["trsvcid"] == ports[1 - first]
    spdk.listener("listener_set_ana_state", first, ana_state="optimized")
    spdk.listener("remove_listener", 1 - first)
    wait_until(lambda: drive(rig, "san0")["trid"]["trsvcid"] == ports[first], "the other path")
    disk.verify()
    spdk.listener("add_listener", 1 - first)


def test_a_namespace_that_is_added_gets_a_bdev(rig, spdk):
    attach(rig, spdk)
    spdk.call("bdev_malloc_create", name="ram", num_blocks=256, block_size=4096)
    spdk.call("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": "ram"})
    wait_until(lambda: "farn2" in rig.bdev_names(), "the bdev")
    rig.export("vm0", "farn2")
    rig.connect().verify()
    spdk.call("bdev_malloc_delete", name="ram")
    wait_until(lambda: "farn2" not in rig.bdev_names(), "the bdev to go")


def test_requests_wait_for_a_target_that_restarts(rig, spdk):
    disk = serve(rig, spdk)
    disk.write(0, A)
    spdk.kill()
    wait_state(rig, "reconnecting")
    read = disk.submit(Op.READ, 0, read=4096)
    spdk.start()
    disk.finish([read])
    assert read.data == A
