"""Guest memory in the simulated IOMMU."""

import errno
import os

from perf import tool
from support.blk import Op
from support.memory import GIB, MIB, GuestMemory, Region
from support.rig import refused
from support.waiting import wait_until

GUEST_BYTES = 272 * MIB


def pinned(bay):
    return bay.iommu()["pinned_bytes"]


def test_memory_is_pinned_only_while_a_drive_is_attached(bay):
    bay.rig.serve("early")
    early = bay.rig.connect("early")
    early.verify()
    assert pinned(bay) == 0
    bay.plug().attach()
    both = pinned(bay)
    bay.rig.disconnect()
    wait_until(lambda: pinned(bay) == both - GUEST_BYTES, "the guest's memory to be unmapped")


def test_vm_with_many_disks_is_pinned_once(bay):
    drive = bay.plug()
    bay.rig.serve("first")
    first = bay.rig.connect("first")
    first.verify()
    drive.attach()
    before = bay.iommu()

    twins = [Region(region.start, region.size, region.offset) for region in first.memory.regions]
    for twin, region in zip(twins, first.memory.regions, strict=True):
        twin.close()
        twin.__dict__ = region.__dict__ | {"close": lambda: None, "free": region.free + MIB}
    bay.rig.export("vm0", "Nvme0n1")
    second = bay.rig.connect(memory=GuestMemory(*twins))
    second.verify()
    assert bay.iommu() == before

    # The mapping outlives the connection that it was made for.
    first.channel.close()
    bay.rig.wait_sessions(0, "first")
    commands = drive["commands"]
    second.write(0, os.urandom(128 << 10), skew=4)
    assert (drive["commands"], bay.iommu()) == (commands + 1, before)


def test_vm_beyond_the_locked_memory_limit_is_bounced(bay):
    drive = bay.plug(mdts=0)
    lucky = drive.connect()
    lucky.verify()
    bay.iommu(limit_bytes=pinned(bay))
    other = bay.plug(mdts=0)
    with refused(-errno.ENOMEM, "cannot map", "own memory"):
        other.attach()
    bay.iommu(limit_bytes=pinned(bay) + 32 * MIB)
    unlucky = other.connect()

    for disk, owner, commands in [(lucky, drive, 2), (unlucky, other, 16)]:
        before = owner["commands"]
        disk.verify(size=MIB)
        assert owner["commands"] - before == commands
    unlucky.verify(size=512)
    unlucky.finish([unlucky.submit(Op.READ, read=2 * MIB) for _ in range(20)])
    line = "controller 'vm1': cannot map 262144 KiB of guest memory"
    wait_until(lambda: line in bay.rig.daemon.log(), "a log line")


def test_address_space_of_39_bits_runs_out_and_is_reused(bay):
    drive = bay.plug(mdts=0)
    drive.attach()
    bay.rig.export("vm0", "Nvme0n1")
    bay.rig.serve("hog")

    def commands_for_a_write():
        disk = bay.rig.connect(memory=GuestMemory(Region(0, 300 * GIB)))
        before = drive["commands"]
        disk.write(0, bytes(MIB))
        return drive["commands"] - before

    bay.rig.connect("hog", memory=GuestMemory(Region(0, 300 * GIB))).verify()
    assert commands_for_a_write() == 8
    wait_until(lambda: "address space is full" in bay.rig.daemon.log(), "a log line")
    bay.rig.disconnect()
    wait_until(lambda: pinned(bay) < GIB, "the guests' memory to be unmapped")
    assert commands_for_a_write() == 1


def test_memory_stays_mapped_until_its_io_has_ended(bay):
    drive = bay.plug(lose=1)
    disk = drive.connect()
    disk.submit(Op.READ, read=4096)
    drive.wait_held(1)
    before = pinned(bay)
    bay.rig.disconnect()
    bay.client.bdev_nvme_set_options(timeout_us=300_000)
    wait_until(lambda: pinned(bay) == before - GUEST_BYTES, "the guest's memory to be unmapped")
    assert drive.recoveries() == (1, 1, 0)


def test_hundreds_of_regions_come_and_go_under_load(bay):
    drive = bay.plug()
    drive.attach()
    parts = bay.client.bdev_split_create("Nvme0n1", 32)
    for part in parts:
        bay.rig.export(part, part)
    flags = ("--time=600", "--depth=4", "--interrupts", "--json", *tool.VERIFIED_MIX)
    with tool.started("vhost", bay.rig.daemon.socket(parts[0]), *flags) as perf:
        wait_until(lambda: drive["commands"] > 100, "the load to start")
        for part in parts[1:]:
            regions = [Region(i * GIB, (i + 1) * MIB + 4096) for i in range(8)]
            bay.rig.connect(part, memory=GuestMemory(*regions)).verify(size=64 << 10)
        assert bay.iommu()["mappings"] > 31 * 8
        bay.rig.disconnect()
        wait_until(lambda: bay.iommu()["mappings"] < 16, "the regions to go")
        perf.process.terminate()
        assert perf.result()["total"]["ios"] > 0
