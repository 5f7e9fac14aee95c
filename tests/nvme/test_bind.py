"""The guards of `ringway nvme`, on a mock of sysfs. tests/nvme/test_guest.py really binds."""

import fcntl
import json
import resource

import pytest
from click.testing import CliRunner

from ringway.cli import main

DRIVE, OTHER = "0000:01:00.0", "0000:01:00.1"


class Tree:
    def __init__(self, root):
        self.root = root
        self.add(DRIVE, "0x010802", "nvme")
        self.put(f"sys/bus/pci/devices/{DRIVE}/nvme/nvme3/model", "Mock drive  \n")
        self.put(f"sys/bus/pci/devices/{DRIVE}/nvme/nvme3/nvme2c3n1/hidden", "1")
        self.put("sys/block/nvme2n1/dev", "259:0\n")
        self.put("sys/block/nvme2n1/nvme2n1p1/dev", "259:1\n")
        self.put("dev/nvme2n1", "")
        self.put("dev/nvme2n1p1", "")
        self.put("sys/bus/pci/drivers/vfio-pci/unbind", "")

    def put(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).unlink(missing_ok=True)
        (self.root / path).symlink_to(self.root / target)

    def add(self, address, kind, driver):
        device = f"sys/bus/pci/devices/{address}"
        self.put(f"{device}/class", kind)
        self.put(f"sys/bus/pci/drivers/{driver}/unbind", "")
        self.link(f"{device}/driver", f"sys/bus/pci/drivers/{driver}")
        self.link(f"sys/kernel/iommu_groups/12/devices/{address}", device)
        self.link(f"{device}/iommu_group", "sys/kernel/iommu_groups/12")

    def run(self, *args, status=0):
        result = CliRunner().invoke(main, ["nvme", "--root", str(self.root), *args])
        assert result.exit_code == status, result.output
        return result.output

    def refuses(self, *args):
        output = self.run("bind", *args, status=1)
        assert not list(self.root.glob("sys/bus/pci/devices/*/driver_override"))
        return output


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def test_list(tree):
    tree.add(OTHER, "0x060400", "pcieport")
    (drive,) = json.loads(tree.run("list", "--json"))
    assert (drive["block_devices"], drive["obstacles"]) == (["nvme2n1"], [])
    assert tree.run("list").splitlines()[1] == (
        f"{DRIVE}  nvme    -     12     nvme2n1  -       Mock drive"
    )


@pytest.mark.parametrize(
    ("path", "text", "words"),
    [
        ("proc/self/mountinfo", "9 1 259:1 / / rw - ext4 /dev/root rw", "p1 is mounted on /"),
        ("proc/self/mountinfo", "9 1 0:33 / /a rw - btrfs /dev/nvme2n1 rw", "1 is mounted on /a"),
        ("proc/swaps", "Filename Type\n/dev/nvme2n1p1 partition 8 0 -2", "p1 is swap"),
        ("sys/block/nvme2n1/nvme2n1p1/holders/dm-0", "", "p1 is held by dm-0"),
        (f"sys/bus/pci/devices/{DRIVE}/sriov_numvfs", "2", "virtual functions"),
    ],
)
def test_drive_in_use(tree, path, text, words):
    tree.put(path, text)
    assert words in tree.refuses(DRIVE)
    assert words in tree.run("list")


def test_partition_that_qemu_has_locked(tree):
    with (tree.root / "dev/nvme2n1p1").open() as partition:
        fcntl.lockf(partition, fcntl.LOCK_SH, 1, 100)
        assert "nvme2n1p1 is in use" in tree.refuses(DRIVE)


def test_drive_whose_users_cannot_be_seen(tree):
    (tree.root / "dev/nvme2n1").unlink()
    assert "cannot be opened" in tree.refuses(DRIVE)


def test_drive_of_another_user_space_driver(tree):
    tree.add(DRIVE, "0x010802", "uio_pci_generic")
    assert "uio_pci_generic" in tree.refuses(DRIVE)
    assert "uio_pci_generic" in tree.run("unbind", DRIVE, status=1)


def test_bound_drive_is_kept_powered(tree):
    tree.add(DRIVE, "0x010802", "vfio-pci")
    tree.put(f"sys/bus/pci/devices/{DRIVE}/power/control", "auto")
    tree.run("bind", DRIVE)
    assert (tree.root / "sys/bus/pci/devices" / DRIVE / "power/control").read_text() == "on"


def test_missing_iommu(tree):
    (tree.root / "sys/bus/pci/devices" / DRIVE / "iommu_group").unlink()
    assert "intel_iommu=on" in tree.refuses(DRIVE)


def test_shared_group(tree):
    tree.add(OTHER, "0x020000", "igb")
    assert f"group 12 with {OTHER}, which the driver igb has" in tree.refuses(DRIVE)
    assert "not an NVMe drive" in tree.refuses(DRIVE, OTHER)


def test_bad_arguments(tree):
    assert "not a PCI address" in tree.refuses("/dev/nvme2n1")
    assert "no PCI device 0000:07:00.0" in tree.refuses(DRIVE, "7:0.0")
    assert "no user" in tree.refuses(DRIVE, "--user", "no such user")


def test_bind_that_the_kernel_ignores_is_undone(tree):
    assert "vfio-pci did not take" in tree.run("bind", DRIVE, status=1)
    assert (tree.root / "sys/bus/pci/devices" / DRIVE / "driver_override").read_text() == "\n"


@pytest.mark.parametrize(
    ("limit", "capabilities", "warns"),
    [(8 << 20, "0", True), (8 << 20, "4000", False), (resource.RLIM_INFINITY, "0", False)],
)
def test_low_locked_memory_limit(tree, monkeypatch, limit, capabilities, warns):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    tree.put("proc/self/status", f"CapEff:\t{capabilities}")
    tree.add(DRIVE, "0x010802", "vfio-pci")
    assert ("limit here is 8192 KiB" in tree.run("bind", DRIVE)) == warns
