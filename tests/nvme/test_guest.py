"""Both back ends on QEMU's NVMe controller, in one guest with an emulated 39-bit IOMMU.

ringwayd runs in the guest, and ringway-perf plays its VMs there.
"""

import errno
import json
import re
import shlex
import signal
import sys
from contextlib import contextmanager

import pytest

from ringway import RpcError
from ringway_vm import Guest, Machine
from ringway_vm.machine import Memory
from support.daemon import BUILD, RELEASE, ROOT, built
from support.memory import MIB
from support.rig import refused
from support.waiting import wait_until

FIRST, SECOND, KERNELS = "0000:00:10.0", "0000:00:11.0", "0000:00:12.0"
IMAGE_BYTES = 32 * MIB
BLOCKS_4K = "logical_block_size=4096,physical_block_size=4096"
NAMESPACES = {
    FIRST: ["", BLOCKS_4K, "ms=8"],
    SECOND: [""],
    KERNELS: ["", BLOCKS_4K, "ms=8"],
}
COMPLAINT = re.compile(r"DMAR.*fault (addr|index)|DRHD: handling|BUG:|WARNING:|Call Trace")
PERF = BUILD / "ringway-perf"
pytestmark = pytest.mark.timeout(900)
# Perl starts many times faster than Python on an emulated CPU, and every Debian system has it.
RPC_CLIENT = (
    "socket(S, 1, 1, 0); connect(S, pack('Sa*', 1, '/run/rpc')) or exit;"
    "syswrite(S, $ARGV[0]); shutdown(S, 1); print <S>"
)


class Lab:
    def __init__(self, guest, folder):
        self.guest, self.folder = guest, folder

    def rpc(self, method, **params):
        request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        output = self.guest.run(shlex.join(["perl", "-e", RPC_CLIENT, request])).stdout
        reply = json.loads(output or '{"result": null}')
        if "error" in reply:
            raise RpcError(method, **reply["error"])
        return reply["result"]

    def cli(self, *args, check=True):
        command = f"PYTHONPATH={ROOT}/python {sys.executable} -m ringway nvme {shlex.join(args)}"
        return self.guest.run(command, check=check)

    def attach(self, name, address):
        return self.rpc("bdev_nvme_attach_controller", name=name, trtype="PCIe", traddr=address)

    def block_device(self, address, nsid):
        folder = f"/sys/bus/pci/devices/{address}/nvme/*"
        return self.guest.run(f"cd {folder}; echo nvme*n{nsid}").stdout.strip()

    @contextmanager
    def daemon(self, prefix="exec"):
        job = self.guest.start(f"{prefix} {RELEASE} -m 3 -S /run -r /run/rpc 2>/shared/log")
        try:
            wait_until(lambda: self.rpc("spdk_get_version"), "the daemon", timeout=120)
            yield
        finally:
            self.rpc("spdk_kill_instance", sig_name="SIGTERM")
            status = job.wait(check=False).status
            print(self.log())
        assert status == 0
        assert not COMPLAINT.search(log := self.guest.kernel_log()), log
        assert "vtd_" not in self.guest.qemu_log()

    def log(self):
        return (self.guest.shared / "log").read_text()

    def export_halves(self, bdev):
        names = self.rpc("bdev_split_create", base_bdev=bdev, split_count=2)
        for name in names:
            self.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=name)
        return names

    def start_load(self, names, flags):
        sockets = " ".join(f"/run/{name}" for name in names)
        mix = "--verify -r 50 --flush-percent 2 --interrupts --queues 2 --timeout 100 --json"
        return self.guest.start(f"exec {PERF} vhost {sockets} {mix} {flags}")

    def verify(self, names, flags):
        assert json.loads(self.start_load(names, flags).wait().stdout)["total"]["blocks_read_back"]

    def verify_all_sizes(self, small_blocks, large_blocks):
        self.verify(small_blocks, "-b 512 -n 100")
        for flags in (
            "-b 4k -n 100 --hugepages",
            "-b 12k -n 40 -q 8 --misalign 516",
            "-b 68k -n 16 -q 4 --misalign 1",
            "-b 3M -n 4 -q 1 --size 6M --misalign 8",
        ):
            self.verify(small_blocks + large_blocks, flags)
        script = f"PYTHONPATH={ROOT}/tests {sys.executable} -S -m nvme.in_guest"
        self.guest.run(f"{script} /run/{small_blocks[0]} /run/{large_blocks[0]}")

    def verify_across(self, names, action):
        """Do `action` twice, each time with I/O before and after."""

        def writes():
            (stats,) = self.rpc("bdev_get_iostat", name=names[0])["bdevs"]
            return stats["num_write_ops"]

        load = self.start_load(names, "-t 600 -q 16 --size 256k")
        for turn in range(3):
            goal = writes() + 30
            wait_until(lambda goal=goal: writes() > goal, "more writes", timeout=120)
            if turn < 2:
                action()
        load.send_signal(signal.SIGTERM)
        assert json.loads(load.wait().stdout)["total"]["blocks_read_back"]

    def assert_placed(self, name, address, nsid):
        """Verification alone would miss reads and writes that go to the same wrong place."""
        self.guest.run(f"{PERF} vhost /run/{name} --verify -r 0 --sequential -b 64k -q 1 -n 2")
        with (self.folder / f"{address[-4:-2]}-{nsid}").open("rb") as image:
            image.seek(IMAGE_BYTES // 2 + (68 << 10))
            assert (68 << 10).to_bytes(8, "little") in image.read(32)


def drive_arguments(folder):
    for address, namespaces in NAMESPACES.items():
        slot = address[-4:-2]
        yield from ("-device", f"nvme,id=c{slot},serial=S{slot},addr=0x{slot},max_ioqpairs=4")
        for nsid, options in enumerate(namespaces, 1):
            image = folder / f"{slot}-{nsid}"
            with image.open("wb") as file:
                file.truncate(IMAGE_BYTES)
            drive = f"file={image},id=d{slot}-{nsid},if=none,format=raw,discard=unmap"
            yield from ("-drive", f"{drive},cache=unsafe")
            device = f"nvme-ns,bus=c{slot},drive=d{slot}-{nsid},nsid={nsid},{options}"
            yield from ("-device", device.rstrip(","))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    built(RELEASE)
    folder = tmp_path_factory.mktemp("drives")
    machine = Machine(
        memory=[Memory(1024)],
        modules=["nvme poll_queues=1", "vfio-pci", "vfio_iommu_type1"],
        kernel_arguments=["intel_iommu=on", "hugepages=32"],
        machine_options=["kernel-irqchip=split"],
        qemu_arguments=["-device", "intel-iommu,intremap=on,aw-bits=39", *drive_arguments(folder)],
    )
    with Guest(machine) as guest:
        lab = Lab(guest, folder)
        guest.run("until [ $(ls /dev/ng* | wc -l) = 7 ]; do sleep 0.1; done")
        lab.cli("bind", FIRST, SECOND, "--user", "nobody")
        yield lab


def test_user_space_driver(lab):
    with lab.daemon():
        with refused(-errno.ENODEV, "bound to nvme", "ringway nvme bind"):
            lab.attach("Nvme2", KERNELS)
        with refused(-errno.ENODEV, "not an NVMe drive"):
            lab.attach("Nvme2", "00:00.0")
        assert lab.attach("Nvme0", FIRST) == ["Nvme0n1", "Nvme0n2"]
        assert lab.attach("Nvme1", SECOND) == ["Nvme1n1"]
        (info,) = lab.rpc("bdev_nvme_get_controllers", name="Nvme0")
        assert (info["serial_number"], info["sgl"], info["shadow_doorbells"]) == ("S10", True, True)
        assert "8 bytes of metadata" in info["namespaces"][2]["refused"]

        small, large, other = map(lab.export_halves, ["Nvme0n1", "Nvme0n2", "Nvme1n1"])
        lab.verify_all_sizes([small[1], other[0]], large[1:])
        lab.assert_placed(large[1], FIRST, 2)
        lab.verify_across(
            [*small, other[1]], lambda: lab.rpc("bdev_nvme_reset_controller", name="Nvme0")
        )
        drives = lab.rpc("bdev_nvme_get_controllers")
        assert [(drive["resets"], drive["timeouts"]) for drive in drives] == [(2, 0), (0, 0)]
        assert lab.rpc("bdev_nvme_get_controller_health_info", name="Nvme0")["host_write_commands"]
        assert "cannot map" not in lab.log()

        assert "has its IOMMU group open" in lab.cli("unbind", SECOND, check=False).stderr
        assert "another process" in lab.guest.run(f"{PERF} nvme {FIRST}", check=False).stderr
        # The kernel waits in this write until the daemon has let go.
        lab.guest.run(f"echo {SECOND} >/sys/bus/pci/drivers/vfio-pci/unbind")
        assert [drive["name"] for drive in lab.rpc("bdev_nvme_get_controllers")] == ["Nvme0"]
        lab.guest.run(f"echo {SECOND} >/sys/bus/pci/drivers_probe")
        lab.verify(small, "-n 50")
    assert "shutdown failed" not in lab.log()


def test_low_locked_memory_limit(lab):
    without_privilege = "ulimit -l {}; exec setpriv --bounding-set -ipc_lock"
    with lab.daemon(without_privilege.format(64)), refused(-errno.ENOMEM, "limit of 64 KiB"):
        lab.attach("Nvme0", FIRST)
    with lab.daemon(without_privilege.format(38 << 10)):
        lab.attach("Nvme0", FIRST)
        lab.verify(lab.export_halves("Nvme0n1")[:1], "-b 1M -q 4 -n 8")
    assert "controller 'Nvme0n1p0': cannot map" in lab.log()


def test_perf_drives_queue_pairs(lab):
    flags = "--verify -r 50 --flush-percent 2 -n 400 -q 128 -b 12k --misalign 4 -m 3 --json"
    result = json.loads(lab.guest.run(f"{PERF} nvme {FIRST} {SECOND} {flags}").stdout)
    assert [(disk["name"], disk["ios"]) for disk in result["disks"]] == [
        (FIRST, 400),
        (SECOND, 400),
    ]
    assert result["total"]["blocks_read_back"]
    result = json.loads(lab.guest.run(f"{PERF} bdev nvme:{FIRST} nvme:{SECOND} {flags}").stdout)
    assert [disk["ios"] for disk in result["disks"]] == [400, 400]
    for flags, words in [("--namespace 3", "metadata"), ("-b 1M", "at most 524288")]:
        assert words in lab.guest.run(f"{PERF} nvme {FIRST} {flags}", check=False).stderr


def test_passthrough(lab):
    disk = lab.block_device(KERNELS, 1)
    paths = [f"/dev/ng{disk[4:-1]}{nsid}" for nsid in (1, 2, 3)]
    controller = f"/sys/class/nvme/{disk[:-2]}"

    def reset():
        lab.guest.run(f"echo 1 >{controller}/reset_controller")

    with lab.daemon():
        lab.guest.run(f"mkswap -q /dev/{disk}; swapon /dev/{disk}")
        with refused(-errno.EBUSY, "mounted"):
            lab.rpc("bdev_uring_cmd_create", name="small", filename=paths[0])
        lab.guest.run(f"swapoff /dev/{disk}")
        with refused(-errno.ENOTSUP, "8 bytes of metadata"):
            lab.rpc("bdev_uring_cmd_create", name="odd", filename=paths[2])

        lab.rpc("bdev_uring_cmd_create", name="small", filename=paths[0])
        lab.rpc("bdev_uring_cmd_create", name="large", filename=paths[1], poll=False)
        # Polling is not forced: it can crash older kernels.
        release = [int(number) for number in lab.guest.run("uname -r").stdout.split(".")[:2]]
        assert [
            (bdev["block_size"], bdev["driver_specific"]["uring_cmd"]["polled"])
            for bdev in lab.rpc("bdev_get_bdevs")
        ] == [(512, release >= [6, 8]), (4096, False)]
        saved = lab.rpc("framework_get_config", name="bdev")
        assert [call["params"].get("poll") for call in saved] == [None, False]
        with refused(-errno.EBUSY, "locked"):
            lab.rpc("bdev_uring_cmd_create", name="again", filename=paths[0])
        assert "is in use" in lab.cli("bind", KERNELS, check=False).stderr

        small, large = lab.export_halves("small"), lab.export_halves("large")
        lab.verify_all_sizes(small[:1], large[1:])
        lab.assert_placed(large[1], KERNELS, 2)
        lab.rpc("bdev_uring_cmd_delete", name="large")
        lab.verify_across(small, reset)
        assert lab.rpc("bdev_uring_cmd_rescan", name="small")


def test_unbind(lab):
    assert lab.guest.run("stat -c %U /dev/vfio/[0-9]*").stdout.split()[0] == "nobody"
    assert lab.cli("unbind", FIRST).stdout == f"{FIRST} is bound to nvme.\n"
    wait_until(lambda: "*" not in lab.block_device(FIRST, 2), "the kernel's disks")
