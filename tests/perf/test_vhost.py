"""`ringway-perf vhost` against the daemon."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from perf import tool
from ringway import Client
from support.daemon import Daemon
from support.host import spare_hugepages
from support.waiting import DEADLINE, wait_until

RINGS = pytest.mark.parametrize("ring", [[], ["--packed"]], ids=["split", "packed"])
MODES = pytest.mark.parametrize("mode", [[], ["--interrupts"]], ids=["polled", "interrupts"])


def export(daemon, name, **options):
    daemon.rpc(
        "vhost_create_blk_controller", ctrlr=name, dev_name=name, packed_ring=True, **options
    )
    return daemon.socket(name)


def memory_disk(daemon, name, kind="malloc", mib=8, block_size=512, **options):
    blocks = mib * tool.MIB // block_size
    daemon.rpc(f"bdev_{kind}_create", name=name, num_blocks=blocks, block_size=block_size)
    return export(daemon, name, **options)


def iostat(daemon, name):
    return daemon.rpc("bdev_get_iostat", name=name)["bdevs"][0]


@pytest.fixture(scope="module")
def shared():
    """One daemon for the tests that do it no harm. Each makes a disk under a name of its own."""
    daemon = Daemon()
    try:
        yield daemon.start()
    finally:
        daemon.close()


@pytest.fixture(scope="module")
def ram_socket(shared):
    return memory_disk(shared, "ram", mib=32)


@pytest.fixture(scope="module")
def null_socket(shared):
    return memory_disk(shared, "null", kind="null")


@RINGS
@MODES
@pytest.mark.parametrize("chains", [[], ["--no-indirect"]], ids=["indirect", "direct"])
@pytest.mark.parametrize("event_idx", [True, False], ids=["event-idx", "flags"])
def test_verified_io(ram_socket, ring, mode, chains, event_idx):
    flags = [*ring, *mode, *chains, *([] if event_idx else ["--no-event-idx"])]
    result = tool.result("vhost", ram_socket, *tool.VERIFIED_MIX, "--queues=2", "-n2000", *flags)
    total = result["total"]
    assert total["ios"] == 2000
    assert min(total["reads"], total["flushes"], total["blocks_read_back"]) > 0
    assert total["event_idx"] == event_idx
    assert total["inflight"]


@pytest.mark.parametrize(
    "flags",
    [
        "--block-size=8M --depth=2 --count=8",
        "--block-size=512 --sequential --misalign=3 --count=1000",
        "--ring-size=8 --depth=8 --batch=3 --count=1000 --no-inflight",
        "--packed --ring-size=8 --depth=8 --count=1000 --interrupts",
        "--packed --ring-size=21 --depth=7 --no-indirect --count=1000",
        "--depth=1024 --batch=256 --count=5000",
    ],
)
def test_verified_io_at_the_edges(ram_socket, flags):
    total = tool.result("vhost", ram_socket, *tool.VERIFIED_MIX, *flags.split())["total"]
    assert total["blocks_read_back"] > 0
    assert total["inflight"] == ("--no-inflight" not in flags)


@RINGS
@pytest.mark.parametrize("kind", ["uring", "aio"])
def test_verified_io_on_splits_of_a_file(shared, tmp_path, kind, ring):
    name = f"{kind}{len(ring)}"
    shared.rpc(f"bdev_{kind}_create", name=name, filename=str(tool.blank_file(tmp_path / "disk")))
    parts = shared.rpc("bdev_split_create", base_bdev=name, split_count=2)
    sockets = [export(shared, part) for part in parts]
    disks = tool.result("vhost", *sockets, *tool.VERIFIED_MIX, "--count=1000", *ring)["disks"]
    assert [(disk["name"], disk["ios"]) for disk in disks] == [(str(s), 1000) for s in sockets]


@RINGS
def test_polling_suppresses_interrupts_past_the_index_wrap(null_socket, ring):
    total = tool.result("vhost", null_socket, "--count=200000", *ring)["total"]
    assert total["ios"] == 200000
    # The daemon may raise one whenever a queue starts.
    assert total["interrupts"] <= 2


@RINGS
def test_interrupts_drive_a_queue_of_depth_one(null_socket, ring):
    total = tool.result("vhost", null_socket, "-q1", "-n1000", "--interrupts", *ring)["total"]
    assert total["ios"] == 1000
    assert total["interrupts"] > 0


@RINGS
@pytest.mark.parametrize("flags", [[], ["--no-event-idx"]], ids=["event-idx", "flags"])
def test_a_target_that_fell_asleep_is_kicked(shared, null_socket, ring, flags):
    def reads():
        return iostat(shared, "null")["num_read_ops"]

    before = reads()
    with tool.started("vhost", null_socket, "--time=60", "--json", *ring, *flags) as perf:
        for _ in range(3):
            wait_until(lambda before=before: reads() > before + 1000, "more reads")
            perf.pause()
            before = reads()
            shared.wait_idle()
            perf.resume()
        wait_until(lambda: reads() > before + 1000, "more reads")
        perf.process.terminate()
        assert perf.result()["total"]["kicks"] > 0


def test_guest_memory_on_hugepages(daemon):
    socket = memory_disk(daemon, "disk")
    flags = [*tool.VERIFIED_MIX, "--hugepages", "--time=60", "--json"]
    with spare_hugepages(1), tool.started("vhost", socket, *flags) as perf:
        wait_until(lambda: iostat(daemon, "disk")["num_read_ops"], "the first read")
        status = Path(f"/proc/{perf.process.pid}/status").read_text()
        assert re.search(r"HugetlbPages:\s+2048 kB", status)
        perf.process.terminate()
        assert perf.result()["total"]["blocks_read_back"] > 0


@pytest.mark.parametrize("flags", [["--time=0.2"], ["--verify", "--count=3000"]])
def test_counts_equal_the_daemons(shared, flags):
    names = [f"counted{len(flags)}-{index}" for index in range(3)]
    sockets = [memory_disk(shared, name) for name in names]
    result = tool.result("vhost", *sockets, "--read-percent=70", "--queues=2", *flags)
    for name, disk in zip(names, result["disks"], strict=True):
        stat = iostat(shared, name)
        assert stat["num_read_ops"] == disk["reads"] + disk["blocks_read_back"] > 0
        assert stat["bytes_read"] == disk["bytes_read"] + 4096 * disk["blocks_read_back"]
        assert stat["num_write_ops"] == disk["writes"] > 0
        assert stat["bytes_written"] == disk["bytes_written"]
    assert result["total"]["ios"] == sum(disk["ios"] for disk in result["disks"])


def test_the_warm_up_is_not_counted(shared):
    socket = memory_disk(shared, "warm", kind="null")
    total = tool.result("vhost", socket, "--warmup=0.3", "--time=0.1")["total"]
    assert 0 < total["reads"] < iostat(shared, "warm")["num_read_ops"]


def test_a_workload_that_the_disk_cannot_take_is_refused(shared):
    socket = memory_disk(shared, "strict", block_size=4096, readonly=True)
    assert "the disk is read-only" in tool.failure("vhost", socket, "--read-percent=99")
    assert "the disk's 4096-byte blocks" in tool.failure("vhost", socket, "--block-size=512")


def test_verification_catches_a_null_disk(null_socket):
    error = tool.failure("vhost", null_socket, *tool.VERIFIED_MIX, "--count=1000")
    assert f"{null_socket}: data mismatch at offset" in error


def test_verification_catches_a_file_put_back_to_an_older_state(shared, tmp_path):
    path = tool.blank_file(tmp_path / "disk", 4096)
    shared.rpc("bdev_aio_create", name="stale", filename=str(path))
    flags = ["--verify", "--read-percent=90", "--depth=1", f"--time={2 * DEADLINE}"]
    with (
        tool.started("vhost", export(shared, "stale"), *flags) as perf,
        path.open("r+b", buffering=0) as file,
    ):
        wait_until(lambda: iostat(shared, "stale")["num_write_ops"], "the first write")
        # With the load stopped and its one request done, the copy is of one whole generation.
        perf.pause()
        old = wait_until(lambda: whole_block(file), "the block to settle")
        perf.resume()

        def put_back():
            os.pwrite(file.fileno(), old, 0)
            os.fdatasync(file.fileno())
            return perf.process.poll() is not None

        wait_until(put_back, "the run to fail")
        assert "the sector holds generation" in perf.failure()


def whole_block(file):
    data = os.pread(file.fileno(), 4096, 0)
    tags = {data[start + 8 : start + 16] for start in range(0, 4096, 512)}
    return data if len(tags) == 1 and any(data) else None


@MODES
def test_a_disconnect_fails_the_run(daemon, mode):
    socket = memory_disk(daemon, "disk", kind="null")
    with tool.started("vhost", socket, "--time=60", *mode) as perf:
        wait_until(lambda: iostat(daemon, "disk")["num_read_ops"], "the first read")
        daemon.kill()
        assert f"{socket}: the target disconnected" in perf.failure()


def test_100_guests_provisioned_and_connected_at_once_all_write(daemon, tmp_path):
    path = tool.blank_file(tmp_path / "disk", 100 * tool.MIB)
    daemon.rpc("bdev_uring_create", name="drive", filename=str(path))
    parts = daemon.rpc("bdev_split_create", base_bdev="drive", split_count=100)
    flags = ["--verify", "--read-percent=0", "--block-size=256k", "--depth=4", "--count=8"]

    def provision(part):
        with Client(daemon.rpc_socket, timeout=DEADLINE) as client:
            client.call("vhost_create_blk_controller", ctrlr=part, dev_name=part)
        return daemon.socket(part)

    with ThreadPoolExecutor(len(parts)) as pool:
        sockets = list(pool.map(provision, parts))
    with ExitStack() as stack:
        hosts = [
            stack.enter_context(
                tool.started("vhost", *sockets[first::5], *flags, "--interrupts", "--json")
            )
            for first in range(5)
        ]
        disks = [disk for host in hosts for disk in host.result()["disks"]]
    assert [disk["writes"] for disk in disks] == [8] * 100
    assert {iostat(daemon, part)["bytes_written"] for part in parts} == {2 * tool.MIB}


@MODES
def test_a_rate_spaces_requests(shared, mode):
    socket = memory_disk(shared, f"paced{len(mode)}")
    result = tool.result("vhost", "--rate=500", "--count=50", "--verify", "-r0", *mode, socket)
    assert result["total"]["ios"] == 50
    assert result["seconds"] >= 49 / 500
