"""Sets up bdevs, controllers and front ends on a daemon, and takes them down again."""

import os
from contextlib import contextmanager

import pytest

from ringway import RpcError
from support.blk import Disk
from support.memory import MIB
from support.waiting import wait_until

INVALID_PARAMS = -32602
FILE_KINDS = ("uring", "aio")
KINDS = {"Null disk": "null", "Malloc disk": "malloc", "URING bdev": "uring", "AIO disk": "aio"}
CPUS = sorted(os.sched_getaffinity(0))
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
CORE = CPUS[-1 - _WORKER % len(CPUS)]
ONE_CORE = ("-m", f"[{CORE}]")


@contextmanager
def refused(code, *words):
    """Expect an RPC error with this code, whose message has all these words."""
    with pytest.raises(RpcError) as caught:
        yield
    assert caught.value.code == code, caught.value
    for word in words:
        assert str(word) in caught.value.message


class Fault:
    """A pass-through bdev that counts requests, and can hold or fail them."""

    def __init__(self, daemon, name, base):
        self.daemon, self.name = daemon, name
        daemon.rpc("test_fault_create", name=name, base_bdev=base)
        # The daemon has looked for a volume store on it.
        self._probe_reads = daemon.rpc("test_fault_get", name=name)["read"]

    def set(self, **lists):
        self.daemon.rpc("test_fault_set", name=self.name, **lists)

    def release(self):
        self.set(hold=[], fail=[])

    def __getitem__(self, counter):
        count = self.daemon.rpc("test_fault_get", name=self.name)[counter]
        return count - self._probe_reads if counter == "read" else count

    def wait_held(self, count):
        wait_until(lambda: self["held"] == count, f"{count} requests to be held")


class Rig:
    """Backing files go in `folder`. A controller `vm0` serves a bdev `vm0-disk`."""

    def __init__(self, daemon, folder):
        self.daemon, self.folder = daemon, folder
        self.rpc = daemon.rpc
        self.faults = {}
        self._disks = []
        self._bystander = None

    def file(self, name="vm0-disk", size=None):
        """The path of a bdev's backing file, which is created or resized if `size` is given."""
        path = self.folder / f"{name}.img"
        if size is not None:
            path.touch()
            os.truncate(path, size)
        return path

    def bdev(self, name, kind="malloc", size=4 * MIB, block_size=512, **params):
        if kind not in FILE_KINDS:
            params["num_blocks"] = size // block_size
        elif "filename" not in params:
            params["filename"] = str(self.file(name, size))
        return self.rpc(f"bdev_{kind}_create", name=name, block_size=block_size, **params)

    def export(self, ctrlr, bdev, **params):
        params.setdefault("packed_ring", True)
        assert self.rpc("vhost_create_blk_controller", ctrlr=ctrlr, dev_name=bdev, **params) is True

    def serve(self, ctrlr="vm0", kind="malloc", size=4 * MIB, block_size=512, **params):
        """Create a controller with `params`, on a new bdev."""
        self.export(ctrlr, self.bdev(f"{ctrlr}-disk", kind, size, block_size), **params)

    def serve_faulty(self, ctrlr="vm0", kind="malloc", size=4 * MIB, **params):
        """Like serve, with a Fault in between, which is returned."""
        name = f"{ctrlr}-fault"
        self.faults[name] = Fault(self.daemon, name, self.bdev(f"{ctrlr}-disk", kind, size))
        self.export(ctrlr, name, **params)
        return self.faults[name]

    def frontend(self, ctrlr="vm0", **options):
        """A Disk that has not connected yet."""
        return self.adopt(Disk(self.daemon.socket(ctrlr), **options))

    def adopt(self, frontend):
        """Have a front end closed with the rig."""
        self._disks.append(frontend)
        return frontend

    def connect(self, ctrlr="vm0", **options):
        return self.frontend(ctrlr, **options).open()

    def disk(self, kind="malloc", size=4 * MIB, block_size=512, **options):
        """Serve a new bdev as vm0, and connect to it."""
        self.serve("vm0", kind, size, block_size)
        return self.connect(**options)

    def settle(self):
        """Do verified I/O as another VM.

        This shows that the daemon still serves. On one core it also takes the reactor through whole
        turns, so what has not happened by then was not about to, and a test need not sleep.
        """
        if not self._bystander:
            self.serve("bystander", size=MIB)
            self._bystander = self.connect("bystander")
        for sector in range(3):
            self._bystander.verify(sector)

    def describe(self, bdev):
        (description,) = self.rpc("bdev_get_bdevs", name=bdev)
        return description

    def bdev_names(self):
        return [bdev["name"] for bdev in self.rpc("bdev_get_bdevs")]

    def controller(self, ctrlr="vm0"):
        (description,) = self.rpc("vhost_get_controllers", name=ctrlr)
        return description

    def wait_sessions(self, count, ctrlr="vm0"):
        wait_until(lambda: len(self.controller(ctrlr)["sessions"]) == count, f"{count} sessions")

    def state(self):
        """All that a refused call must leave as it was."""
        sockets = sorted(self.daemon.socket_dir.glob("[!.]*"))

        def between_openings():
            """The daemon keeps trying a recorded store that does not open."""
            bdevs = self.rpc("bdev_get_bdevs")
            return "a store that is being opened" not in repr(bdevs) and [bdevs]

        (bdevs,) = wait_until(between_openings, "the opening of a store to end")
        return bdevs, self.rpc("vhost_get_controllers"), sockets

    def disconnect(self):
        """Close all front ends, and release held requests, which the daemon would wait for."""
        while self._disks:
            self._disks.pop().close()
        if self.faults and self.daemon.process and self.daemon.process.poll() is None:
            for name in self.faults.keys() & self.bdev_names():
                self.faults[name].release()

    def crash(self):
        """Close all front ends, kill the daemon and start it again."""
        self.disconnect()
        self.daemon.kill()
        self.daemon.start()

    def clear(self):
        """Leave the daemon as it started."""
        self.disconnect()
        for call in self.rpc("state_get_missing"):
            if call["kind"] == "nvme":
                self.rpc("state_forget", name=call["name"])
        for controller in self.rpc("vhost_get_controllers"):
            self.wait_sessions(0, controller["ctrlr"])
            self.rpc("vhost_delete_controller", ctrlr=controller["ctrlr"])
        for bdev in self.rpc("bdev_get_bdevs"):
            if kind := (KINDS | {"NBD disk": "nbd"}).get(bdev["product_name"]):
                self.rpc(f"bdev_{kind}_delete", name=bdev["name"])
        assert self.state() == ([], [], [])
