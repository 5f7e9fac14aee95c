"""What needs NVMe drives or the kernel's target, in a guest that has both."""

import json
import sys
from pathlib import Path

import pytest

from bench.command import contenders, grid, measure
from ringway_vm import Guest, Machine, Memory
from support.daemon import RELEASE, ROOT, built

pytestmark = pytest.mark.timeout(1800)
BOUND, KERNELS = ["0000:00:10.0", "0000:00:11.0"], "0000:00:12.0"
PYTHON = f"PYTHONPATH={ROOT}/python:{ROOT}/tests {sys.executable}"
# The report is tested elsewhere, and takes minutes on an emulated CPU.
MEASURE = """
import dataclasses, json, sys
from ringway.commands import bench
options = bench.bench.make_context('bench', sys.argv[1:]).params
del options['output']
print(json.dumps(dataclasses.asdict(bench.run(bench._settings(options))), default=str))
"""


@pytest.fixture(scope="module")
def guest():
    built(RELEASE)
    arguments = ["-device", "intel-iommu,intremap=on"]
    for slot in (address[-4:-2] for address in [*BOUND, KERNELS]):
        arguments += ["-blockdev", f"null-co,node-name=d{slot},size={64 << 20},read-zeroes=on"]
        arguments += ["-device", f"nvme,serial=S{slot},addr=0x{slot},drive=d{slot}"]
    machine = Machine(
        memory=[Memory(2048)],
        modules=["nvme", "vfio-pci", "vfio_iommu_type1"],
        kernel_arguments=["intel_iommu=on"],
        machine_options=["kernel-irqchip=split"],
        qemu_arguments=arguments,
    )
    with Guest(machine) as booted:
        booted.run("until [ $(ls /dev/nvme?n1 | wc -l) = 3 ]; do sleep 0.1; done")
        booted.run(f"{PYTHON} -m ringway nvme bind {' '.join(BOUND)}")
        yield booted


def block_device(guest):
    return guest.run(
        f"cd /sys/bus/pci/devices/{KERNELS}/nvme/*; echo /dev/$(echo nvme*n1)"
    ).stdout.strip()


def test_kernel_target(guest):
    guest.run("modprobe -a vhost_scsi target_core_file; mount -t configfs none /sys/kernel/config")
    guest.run(f"{PYTHON} {Path(__file__).with_name('in_guest.py')} {block_device(guest)}", 600)


def test_nvme_drives(guest):
    flags = " ".join(f"--drive={name}" for name in [*BOUND, block_device(guest)])
    flags += f" --precondition={BOUND[0]} --peers=none --force --turns=1 --seconds=0.3"
    text = guest.run(f'{PYTHON} -c "{MEASURE}" bdev drive {flags}', 1500).stdout
    bdev, drive = json.loads(text)["cases"]
    assert bdev["failed"] == drive["failed"] == []
    reads, writes, _ = bdev["charts"][0]["points"]
    assert {"uring_cmd", "nvme", "bare driver"} <= set(reads["series"])
    assert list(writes["series"]) == ["null", "malloc", "volume on malloc", "nvme", "bare driver"]
    assert grid(bdev["charts"][-1]) == [("random read", 1), ("random read", 2)]
    assert len(drive["charts"][0]["points"]) == 18


def test_guests_start_together_on_scsi(folder):
    flags = ["--guests", "--peers=none", "--scsi", "--depth=4", "--read-percent=70", "--turns=2"]
    (chart,) = measure(folder, "custom", *flags, "--seconds=1")["custom"]["charts"]
    assert contenders(chart) == ["ringway"]
    for turn in chart["points"][0]["series"]["ringway"]["turns"]:
        assert 0 < turn["least_vm_iops"] <= turn["iops"] / 2
