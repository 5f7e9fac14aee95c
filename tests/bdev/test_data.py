"""Each kind of bdev keeps, zeroes and counts what it is given."""

import base64
import os
import struct

import pytest

from support.blk import IOERR, SECTOR, UNMAP, Op, extent
from support.memory import KIB, MIB
from support.rig import FILE_KINDS, INVALID_PARAMS, refused

storing = pytest.mark.parametrize("kind", ["malloc", *FILE_KINDS])
TRAFFIC = ["num_read_ops", "bytes_read", "num_write_ops", "bytes_written"]
TRAFFIC += ["num_unmap_ops", "bytes_unmapped"]


def counters(rig, name="vm0-disk"):
    (found,) = rig.rpc("bdev_get_iostat", name=name)["bdevs"]
    assert found["name"] == name
    return found


def traffic(rig, name="vm0-disk"):
    found = counters(rig, name)
    return [found[key] for key in TRAFFIC]


@storing
@pytest.mark.parametrize("flags", [0, UNMAP], ids=["keep", "unmap"])
@pytest.mark.parametrize(("sector", "sectors"), [(3, 1), (7, 5000)])
def test_write_zeroes_clears_exactly_its_range(rig, kind, flags, sector, sectors):
    disk = rig.disk(kind)
    model = bytearray(os.urandom(4 * MIB))
    disk.write(0, model)
    disk.finish([disk.submit(Op.WRITE_ZEROES, 0, extent(sector, sectors, flags))])
    model[sector * SECTOR : (sector + sectors) * SECTOR] = bytes(sectors * SECTOR)
    assert disk.read(0, 4 * MIB) == model


@storing
@pytest.mark.parametrize("level", [None, "0", "1"])
def test_the_largest_block_size_works(start_rig, kind, level):
    rig = start_rig()
    legs = [rig.bdev(name, kind, 16 * MIB, block_size=64 * KIB) for name in "ab"]
    if level == "0":
        with refused(INVALID_PARAMS, "strip"):
            rig.rpc("bdev_raid_create", name="r", raid_level="0", base_bdevs=legs, strip_size_kb=32)
    if level:
        strip = {"strip_size_kb": 64} if level == "0" else {}
        rig.rpc("bdev_raid_create", name="r", raid_level=level, base_bdevs=legs, **strip)
    rig.export("vm0", "r" if level else "a")
    disk, data = rig.connect(), os.urandom(256 * KIB)
    disk.write(0, data)
    disk.finish([disk.submit(Op.WRITE_ZEROES, 0, extent(0, 128 * KIB // SECTOR, 0))])
    assert disk.read(0, len(data)) == bytes(128 * KIB) + data[128 * KIB :]


@storing
def test_discard_keeps_what_lies_around_it(rig, kind):
    disk = rig.disk(kind)
    data = os.urandom(4 * MIB)
    disk.write(0, data)
    disk.finish([disk.submit(Op.DISCARD, 0, extent(3, 4096))])
    after, start, end = disk.read(0, 4 * MIB), 3 * SECTOR, 4099 * SECTOR
    assert (after[:start], after[end:]) == (data[:start], data[end:])
    if kind in FILE_KINDS:
        assert rig.file().stat().st_size == 4 * MIB
        assert rig.file().stat().st_blocks * SECTOR < 2 * MIB + 64 * KIB


@pytest.mark.parametrize("kind", FILE_KINDS)
def test_more_requests_than_the_kernel_queue_holds(rig, kind):
    disk = rig.disk(kind, ring_size=1024, queues=3)
    blocks = [os.urandom(SECTOR) for _ in range(3000)]
    options = {"indirect": True, "notify": False}
    requests = [disk.submit(Op.WRITE, n, blocks[n], queue=n % 3, **options) for n in range(3000)]
    requests += [disk.submit(Op.FLUSH, queue=n % 3, **options) for n in range(30)]
    for ring in disk.rings:
        ring.notify()
    disk.finish(requests)
    assert disk.read(0, 3000 * SECTOR) == b"".join(blocks)


def test_new_ram_disk_shows_nothing_of_an_old_one(rig):
    rig.disk().write(0, b"k" * MIB)
    rig.rpc("bdev_malloc_delete", name="vm0-disk", force=True)
    rig.serve("vm1")
    assert rig.connect("vm1").read(0, MIB) == bytes(MIB)


def test_split_parts_map_to_their_own_ranges(rig):
    rig.bdev("base", "uring", 3 * MIB + KIB)
    names = rig.rpc("bdev_split_create", base_bdev="base", split_count=3)
    assert names == ["basep0", "basep1", "basep2"]
    for index, name in enumerate(names):
        rig.export(name, name)
        disk = rig.connect(name)
        assert disk.geometry().capacity == 2048
        disk.write(0, bytes([index + 1]) * MIB)
        disk.finish([disk.submit(Op.WRITE_ZEROES, 0, extent(2047, 1))])
        assert disk.run(Op.WRITE, 2047, b"x" * KIB).status == IOERR
        assert disk.run(Op.DISCARD, 0, extent(2048, 8)).status == IOERR
    parts = (bytes([index + 1]) * (MIB - SECTOR) + bytes(SECTOR) for index in range(3))
    assert rig.file("base").read_bytes() == b"".join(parts) + bytes(KIB)
    assert traffic(rig, "basep1")[2:4] == [count // 3 for count in traffic(rig, "base")[2:4]]


def test_split_of_a_split_with_a_given_size(rig):
    rig.bdev("base", "aio", 16 * MIB, 4096)
    rig.rpc("bdev_split_create", base_bdev="base", split_count=2)
    rig.rpc("bdev_split_create", base_bdev="basep1", split_count=2, split_size_mb=3)
    part = rig.describe("basep1p1")
    assert (part["block_size"], part["num_blocks"]) == (4096, 768)
    assert part["driver_specific"]["split"] == {"base_bdev": "basep1", "offset_blocks": 768}
    rig.export("vm0", "basep1p1")
    rig.connect().write(8, b"k" * 4096)
    assert rig.file("base").read_bytes().index(b"k") == 11 * MIB + 4096


@pytest.mark.parametrize(
    ("method", "params", "left"),
    [
        ("bdev_split_delete", {"base_bdev": "base"}, ["base"]),
        ("bdev_malloc_delete", {"name": "base"}, []),
    ],
)
def test_parts_go_with_their_split_or_their_base(rig, method, params, left):
    rig.rpc("bdev_split_create", base_bdev=rig.bdev("base"), split_count=2)
    rig.export("vm0", "basep1")
    disk = rig.connect()
    assert rig.rpc(method, **params, force=True) is True
    assert rig.bdev_names() == left
    assert disk.run(Op.READ, read=SECTOR).status == IOERR


def test_split_creates_all_parts_or_none(rig):
    rig.bdev("base")
    rig.bdev("basep2")
    before = rig.state()
    with refused(-17, "basep2"):
        rig.rpc("bdev_split_create", base_bdev="base", split_count=4)
    with refused(INVALID_PARAMS, "base"):
        rig.rpc("bdev_split_create", base_bdev="base", split_count=2, split_size_mb=5)
    assert rig.state() == before


@pytest.mark.parametrize("kind", ["null", "malloc", *FILE_KINDS])
def test_counters(rig, kind):
    disk = rig.disk(kind)
    rig.settle()
    assert traffic(rig) == [0] * 6
    disk.write(0, bytes(4 * KIB))
    # However the daemon cuts this one up, it is one request.
    disk.write(0, bytes(2 * MIB), skew=1)
    for _ in range(3):
        disk.read(0, KIB)
    disk.finish([disk.submit(Op.DISCARD, 0, extent(0, 16))])
    assert disk.run(Op.READ, 1 << 40, read=KIB).status == IOERR
    assert traffic(rig) == [3, 3 * KIB, 2, 2 * MIB + 4 * KIB, 1, 8 * KIB]
    if kind in FILE_KINDS:
        assert all(counters(rig)[f"{op}_latency_ticks"] for op in ("read", "write", "unmap"))

    assert rig.rpc("bdev_reset_iostat", name="vm0-disk") is True
    assert traffic(rig) == [0] * 6
    assert any(traffic(rig, "bystander-disk"))
    rig.rpc("bdev_reset_iostat")
    assert not any(traffic(rig, "bystander-disk"))


def test_iostat_takes_a_name_or_names(rig):
    for name in "abc":
        rig.bdev(name, "null")

    def listed(**params):
        return [bdev["name"] for bdev in rig.rpc("bdev_get_iostat", **params)["bdevs"]]

    assert listed() == ["a", "b", "c"]
    assert listed(name="b") == ["b"]
    assert listed(names=["a", "c"], per_channel=False) == ["a", "c"]
    with refused(-19, "No such device", "zz"):
        listed(names=["a", "zz"])


def test_histogram_shows_a_slow_request(rig):
    """The daemon's own clock brackets the held request, so the machine's speed does not matter."""
    fault = rig.serve_faulty()
    disk = rig.connect()
    assert rig.rpc("bdev_enable_histogram", name=fault.name, enable=True) is True

    def now():
        clock = rig.rpc("bdev_get_iostat")
        return clock["ticks"] / clock["tick_rate"]

    fault.set(hold=["write"])
    before = now()
    request = disk.submit(Op.WRITE, 0, bytes(SECTOR))
    fault.wait_held(1)
    held_from = now()
    rig.settle()
    shortest = now() - held_from
    fault.release()
    disk.finish([request])
    longest = now() - before

    result = rig.rpc("bdev_get_histogram", name=fault.name)
    assert result["count"] == 1
    assert result["percentiles_us"]
    for microseconds in result["percentiles_us"].values():
        assert 0.85 * shortest <= microseconds / 1e6 <= 1.15 * longest

    # The buckets, read as SPDK's scripts/histogram.py does.
    buckets = [n for (n,) in struct.iter_unpack("<Q", base64.b64decode(result["histogram"]))]
    steps, lowest = 1 << result["granularity"], result["min_range"]
    assert (len(buckets), sum(buckets)) == ((result["max_range"] - lowest) * steps, 1)
    row, column = divmod(buckets.index(1), steps)
    end = (steps + column + 1) << (row + lowest - 1) if row else (column + 1) << lowest
    assert 0.85 * shortest <= end / result["tsc_rate"] <= 1.15 * longest

    for _ in range(9):
        disk.read(0, SECTOR)
    assert rig.rpc("bdev_get_histogram", name=fault.name)["count"] == 10
