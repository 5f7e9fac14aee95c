"""Models that misbehave. The `bay` fixture fails a test in which the driver provokes one."""

import errno
import os

import pytest

from nvme.simulated import BLOCKS
from ringway.results import QUIRKS
from support.blk import IOERR, Op, extent
from support.rig import refused

DOES_NOTHING, INVALID_OPCODE, INVALID_FIELD, WRITE_FAULT = 1, 0x4001, 0x4002, 0x4280
PM1725A = {"vendor_id": 0x144D, "device_id": 0xA822}
INTEL_600P = {"vendor_id": 0x8086, "device_id": 0xF1A5}
P3700 = {"vendor_id": 0x8086, "device_id": 0x0953}


@pytest.mark.parametrize(
    ("model", "quirks", "zeroings"),
    [
        (PM1725A | {"zeroes_fault": DOES_NOTHING}, None, 0),
        (INTEL_600P | {"zeroes_fault": DOES_NOTHING}, None, 0),
        ({"zeroes_fault": DOES_NOTHING}, ["no_write_zeroes"], 0),
        ({"zeroes_fault": INVALID_OPCODE}, None, 1),
        ({"zeroes_fault": INVALID_FIELD}, None, 1),
    ],
)
def test_zeros_are_written_where_write_zeroes_is_broken(bay, model, quirks, zeroings):
    drive = bay.plug(**model)
    disk = drive.connect(quirks=quirks)
    data = os.urandom(1000 * 512)
    disk.write(0, data)
    for first, count in [(1, 8), (9, 990)]:
        disk.finish([disk.submit(Op.WRITE_ZEROES, 0, extent(first, count))])
    assert disk.read(0, len(data)) == data[:512] + bytes(998 * 512) + data[-512:]
    assert drive["zeroings"] == zeroings


def test_a_media_error_does_not_end_the_use_of_write_zeroes(bay):
    drive = bay.plug(zeroes_fault=WRITE_FAULT)
    disk = drive.connect()
    assert disk.run(Op.WRITE_ZEROES, 0, extent(0, 8)).status == IOERR
    drive.set(zeroes_fault=0)
    disk.finish([disk.submit(Op.WRITE_ZEROES, 0, extent(0, 8))])
    assert drive["zeroings"] == 2


def test_huawei_gets_no_sgls(bay):
    drive = bay.plug(vendor_id=0x19E5, device_id=0x3714, sgl_fault=1)
    disk = drive.connect(pin=True)
    drive.wait_pinned(disk)
    data = os.urandom(4096)
    disk.write(0, data, out_sizes=[16, 512, 1024, 2560])
    assert drive.peek(0, 4096) == data
    assert (drive["sgl_commands"], drive.info()["quirks"]) == (0, ["no_sgl"])


@pytest.mark.parametrize(
    "model",
    [
        PM1725A | {"rest_after_disable_ms": 2300},
        P3700 | {"rest_after_reset_ms": 2000},
        {"vendor_id": 0x1B4B, "device_id": 0x1092, "hates_descriptors": 1},
    ],
)
def test_model_starts_and_resets(bay, model):
    drive = bay.plug(**model)
    disk = drive.connect()
    bay.client.bdev_nvme_reset_controller(drive.name)
    disk.verify()
    assert drive["enables"] == 2


def test_identifiers_need_not_be_unique(bay):
    shape = [{"blocks": BLOCKS, "guid": 1}] * 2
    names = bay.plug(shape).attach() + bay.plug(shape, serial=0).attach()
    assert names == ["Nvme0n1", "Nvme0n2", "Nvme1n1", "Nvme1n2"]
    assert len({bay.rig.describe(name)["uuid"] for name in names}) == 4


def test_second_port_of_a_drive_is_refused(bay):
    shape = [{"blocks": 8, "guid": 1}]
    bay.plug(shape, cmic=3).attach()
    with refused(-errno.EEXIST, "by another port"):
        bay.plug(shape, cmic=3, serial=0).attach()


def test_the_client_knows_the_daemons_quirks(bay):
    with refused(-32602, f"these: {' '.join(QUIRKS)}"):
        bay.plug().attach(quirks=[""])
