"""A daemon with a store, and the CSI driver beside it."""

import base64
import json
import os
import socket
import stat
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from support.daemon import BUILD, built
from support.memory import MIB
from support.waiting import DEADLINE, wait_until

CAPABILITY = {"mount": {}, "access_mode": {"mode": "SINGLE_NODE_WRITER"}}


class Driver:
    """It has a mount namespace of its own, so nothing that it mounts outlasts it."""

    def __init__(self, rig, *flags):
        self.rig, self.rpc, self.flags = rig, rig.rpc, flags
        self.socket, self.kata = rig.daemon.dir / "csi.sock", rig.folder / "kata"
        self.start()

    def start(self, **variables):
        command = ["unshare", "--mount", built(BUILD / "ringway-csi"), "--endpoint", self.socket]
        command += ["--rpc-socket", self.rig.daemon.rpc_socket, "--kata-dir", self.kata]
        self.process = subprocess.Popen(
            [*command, "--store=pool", "--node=n1", *self.flags],
            env=os.environ | {"TMPDIR": str(self.rig.folder)} | variables,
        )
        wait_until(self._listens, "the driver")

    def _listens(self):
        assert self.process.poll() is None
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def close(self):
        self.process.kill()
        self.process.wait(DEADLINE)

    def ask(self, method, **request):
        service = "Node" if method.startswith("Node") else "Controller"
        command = [built(BUILD / "csi/testclient"), self.socket, f"{service}/{method}"]
        return json.loads(subprocess.check_output([*command, json.dumps(request)], timeout=120))

    def call(self, method, code=None, **request):
        """`code` is that of the refusal that is expected."""
        reply = self.ask(method, **request)
        assert reply.get("code") == code, reply
        return reply

    def create(self, name, mib=32, code=None, **request):
        request |= {"capacity_range": {"required_bytes": mib * MIB}}
        reply = self.call(
            "CreateVolume", code, name=name, volume_capabilities=[CAPABILITY], **request
        )
        return code or reply["volume"]["volumeId"]

    def target(self, pod):
        return str(self.rig.folder / "pods" / pod)

    def publish(self, volume, pod, code=None, **request):
        request = {"volume_capability": CAPABILITY, "target_path": self.target(pod)} | request
        self.call("NodePublishVolume", code, volume_id=volume, **request)

    def unpublish(self, volume, pod, code=None):
        self.call("NodeUnpublishVolume", code, volume_id=volume, target_path=self.target(pod))

    def expand(self, volume, pod, mib, code=None):
        request = {"volume_path": self.target(pod), "capacity_range": {"required_bytes": mib * MIB}}
        return self.call("NodeExpandVolume", code, volume_id=volume, **request)

    def description(self, pod):
        name = base64.urlsafe_b64encode(self.target(pod).encode()).decode()
        return json.loads(
            (self.kata / "shared/direct-volumes" / name / "mountInfo.json").read_text()
        )

    def socket_for(self, pod):
        """As Kata's Go runtime finds it: by the device's number, and not by its name."""
        device = Path(self.description(pod)["device"]).stat()
        assert (stat.S_ISBLK(device.st_mode), os.major(device.st_rdev)) == (True, 241)
        store = self.kata / "vhost-user/block"
        (node,) = (n for n in (store / "devices").iterdir() if n.stat().st_rdev == device.st_rdev)
        return store / "sockets" / node.name

    def volumes(self):
        return sorted(volume["name"] for volume in self.rpc("bdev_lvol_get_lvols"))

    def assert_nothing_is_left(self):
        assert (self.volumes(), self.rpc("vhost_get_controllers")) == ([], [])
        assert self.rpc("nbd_get_exports") == []
        assert [path for path in self.kata.rglob("*") if not path.is_dir()] == []
        assert str(self.rig.folder) not in Path(f"/proc/{self.process.pid}/mounts").read_text()


@pytest.fixture
def driver(start_rig, tmp_path, request):
    rig = start_rig("--state-dir", tmp_path / "state")
    rig.rpc("bdev_lvol_create_lvstore", bdev_name=rig.bdev("d", "aio", 2048 * MIB), lvs_name="pool")
    with closing(Driver(rig, *getattr(request, "param", ()))) as driver:
        yield driver
