"""A disk that hangs in the kernel holds up only the VMs that use it. All share one reactor."""

import ctypes
import errno
import os
import select
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from glob import glob
from pathlib import Path

import pytest

from ringway import TransportError
from support.blk import Op
from support.host import freezable_file_system, loop_device, mounted, stallable_device
from support.memory import KIB, MIB
from support.rig import FILE_KINDS, ONE_CORE, refused
from support.waiting import DEADLINE, wait_until

file_kinds = pytest.mark.parametrize("kind", FILE_KINDS)
backings = pytest.mark.parametrize("backing", ["file", "device"])
OLD, NEW = b"1" * 4 * KIB, b"2" * 4 * KIB


@contextmanager
def hangable(folder, backing):
    if backing == "device":
        with stallable_device(folder, MIB) as found:
            yield found
    elif backing == "file on a stalled device":
        with stallable_device(folder, 16 * MIB) as (device, stalled):
            subprocess.run(["mkfs.ext4", "-q", device], check=True)
            with mounted(device, folder / "inner") as mount:
                (mount / "image").write_bytes(bytes(MIB))
                subprocess.run(["sync", "--file-system", mount], check=True)
                yield str(mount / "image"), stalled
    else:
        with freezable_file_system(folder, MIB) as (mount, frozen):
            (mount / "image").write_bytes(bytes(MIB))
            yield str(mount / "image"), frozen


@contextmanager
def healthy(rig, backing):
    (image := rig.file("healthy")).write_bytes(bytes(MIB))
    if backing == "device":
        with loop_device(image) as device:
            yield device
    else:
        yield str(image)


def health(rig, name):
    return rig.rpc("bdev_get_health", name=name)[0]


def hang(rig, disk, bdev, count):
    """Writes with gaps, which the kernel does not merge."""
    before = health(rig, bdev)["in_flight"]
    requests = [disk.submit(Op.WRITE, 16 * (n % 64), OLD, indirect=True) for n in range(count)]
    wait_until(lambda: health(rig, bdev)["in_flight"] == before + count, "the writes to be taken")
    return requests


def descriptors_of(pid):
    """By way of its threads, since the first of a dead process has none."""
    return {int(Path(link).name) for link in glob(f"/proc/{pid}/task/*/fd/*")}


def use(rig, ctrlr):
    """Connect, write in each way, flush and disconnect."""
    disk = rig.connect(ctrlr)
    disk.finish([disk.submit(Op.WRITE, 8 * n, NEW) for n in range(32)])
    disk.verify(0, 64 * KIB, skew=1)
    disk.flush()
    disk.stop_queue(0)
    disk.disconnect()
    rig.wait_sessions(0, ctrlr)


def is_readable(disk, seconds):
    return bool(select.select([disk.channel.socket], [], [], seconds)[0])


@file_kinds
@pytest.mark.parametrize("backing", ["file", "device", "file on a stalled device"])
def test_others_are_served_while_a_stop_waits_for_a_hung_disk(rig, kind, backing):
    with hangable(rig.folder, backing) as (path, hung):
        rig.export("sick", rig.bdev("sick", kind, filename=path))
        rig.serve("well", kind)
        sick = rig.connect("sick")
        with hung():
            requests = hang(rig, sick, "sick", 32)
            use(rig, "well")
            sick.begin_stop(0)
            use(rig, "well")
            # Past the time after which requests are cut off where they can be.
            wait_until(lambda: health(rig, "sick")["oldest_request_ms"] > 1200, "time to pass")
            assert not is_readable(sick, 0.05)
            assert not sick.reap()
        assert sick.finish_stop(0) == 32
        sick.finish(requests)
        rig.clear()


@file_kinds
@backings
def test_a_new_daemon_serves_healthy_disks_beside_a_dead_one(start_rig, tmp_path, kind, backing):
    rig = start_rig(*ONE_CORE, "--state-dir", tmp_path / "state")
    with hangable(tmp_path, backing) as (path, hung), healthy(rig, backing) as healthy_path:
        rig.export("sick", rig.bdev("sick", kind, filename=path))
        rig.export("well", rig.bdev("well", kind, filename=healthy_path))
        sick, well = rig.connect("sick"), rig.connect("well")
        old = rig.daemon.process
        with hung():
            stuck = hang(rig, sick, "sick", 32)
            busy = [well.submit(Op.WRITE, 8 * n, NEW) for n in range(32)]
            old.kill()
            rig.daemon.process = None
            rig.daemon.client.close()
            # QEMU reconnects only after this.
            assert is_readable(well, DEADLINE)
            rig.daemon.start()
            wait_until(rig.daemon.socket("well").exists, "the healthy disk")
            wait_until(lambda: rig.rpc("vhost_get_controllers"), "the healthy disk")
            well.reconnect()
            well.finish(busy)
            well.verify()
            well.flush()
            # Only what io_uring has handed to a device goes on without its process.
            assert old.poll() is None or (kind, backing) == ("uring", "device")
            assert rig.bdev_names() == ["well"]
            # Its guest could otherwise reset, and reuse the buffers that the kernel still has.
            assert not is_readable(sick, 0)
        assert is_readable(sick, DEADLINE)
        assert old.wait(DEADLINE) == -signal.SIGKILL
        wait_until(lambda: not rig.rpc("state_get_missing"), "the hung disk to be free")
        sick.reconnect()
        sick.finish(stuck)
        sick.write(0, NEW)
        assert sick.read(0, 4 * KIB) + sick.read(16, 4 * KIB) == NEW + OLD
        rig.daemon.stop()


@pytest.mark.parametrize("backing", ["file", "file on a stalled device"])
def test_only_a_stuck_write_of_the_state_keeps_the_next_daemon_out(start_rig, tmp_path, backing):
    """A frozen file system stops a change before its write, and a stalled device within it."""
    with hangable(tmp_path, backing) as (path, hung), ThreadPoolExecutor() as pool:
        rig = start_rig("--state-dir", Path(path).parent / "state")
        rig.bdev("saved", "null")
        old = rig.daemon.process
        with hung():
            call = pool.submit(rig.bdev, "unsaved", "null")
            wait_until(lambda: "D" in rig.daemon.thread_states(), "the change to block")
            assert not wait([call], 0.3).done
            old.kill()
            assert isinstance(call.exception(DEADLINE), TransportError)
            rig.daemon.process = None
            if backing == "file":
                rig.daemon.start()
                assert rig.bdev_names() == ["saved"]
            else:
                rig.daemon.spawn()
                assert rig.daemon.process.wait(DEADLINE) == rig.daemon.wait() == 1
                assert "another daemon uses the state folder" in rig.daemon.log()
        old.wait(DEADLINE)
        rig.daemon.restart()
        assert "saved" in rig.bdev_names()
        rig.daemon.stop()


def test_a_stop_over_a_frozen_state_folder_lets_the_next_daemon_in(start_rig, tmp_path):
    """The stop rewrites the state, to fold the changes into it."""
    with hangable(tmp_path, "file") as (path, hung):
        rig = start_rig("--state-dir", Path(path).parent / "state", "--call-timeout", "1")
        rig.bdev("first", "null")
        rig.bdev("second", "null")
        old = rig.daemon.process
        with hung():
            old.terminate()
            wait_until(lambda: "ending without it" in rig.daemon.log(), "the stop's deadline")
            rig.daemon.process = None
            rig.daemon.client.close()
            wait_until(lambda: not descriptors_of(old.pid) - {0, 1, 2}, "the sweeper")
            rig.daemon.start()
            assert rig.bdev_names() == ["first", "second"]
        assert old.wait(DEADLINE) == 1
        rig.daemon.stop()


def test_a_bdev_that_is_going_cannot_be_split(start_rig, tmp_path):
    """Its records, and its parts', are for the call that removes it to settle."""
    rig = start_rig("--call-timeout", "1")
    with hangable(tmp_path, "device") as (path, hung):
        rig.rpc(
            "bdev_split_create", base_bdev=rig.bdev("sick", "aio", filename=path), split_count=1
        )
        rig.rpc("bdev_set_qos_limit", name="sickp0", rw_ios_per_sec=1000)
        with open(path, "r+b", buffering=0) as device, hung():
            device.write(OLD)  # for the last flush to write
            with refused(-errno.ETIMEDOUT, "last flush"):
                rig.rpc("bdev_aio_delete", name="sick")
            for name in ("sick", "sickp0"):
                with refused(-errno.EBUSY, "last flush"):
                    rig.rpc("bdev_split_create", base_bdev=name, split_count=2)


def test_a_daemon_that_is_out_of_descriptors_is_swept_too(start_rig, tmp_path):
    rig = start_rig(prefix=("prlimit", "--nofile=128"))
    with hangable(tmp_path, "file") as (path, hung):
        rig.export("sick", rig.bdev("sick", "uring", filename=path))
        rig.serve("well", "uring")
        sick, well = rig.connect("sick"), rig.connect("well")
        with hung():
            hang(rig, sick, "sick", 1)
            wait_until(lambda: "D" in rig.daemon.thread_states(), "the write to block")
            for number in range(128 - len(descriptors_of(rig.daemon.pid))):
                image = rig.file(f"filler{number}", MIB)
                rig.rpc("bdev_uring_create", name=image.stem, filename=str(image))
            assert len(descriptors_of(rig.daemon.pid)) == 128
            rig.daemon.process.kill()
            assert is_readable(well, DEADLINE)
            assert not is_readable(sick, 0.1)
        assert is_readable(sick, DEADLINE)
        assert rig.daemon.wait() == -signal.SIGKILL


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGABRT], ids=["kill", "crash"])
def test_systemd_hears_of_a_death_that_is_no_exit(start_rig, tmp_path, death):
    name = f"ringway-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")
        systemd.settimeout(DEADLINE)
        rig = start_rig(env={"NOTIFY_SOCKET": f"@{name}"}, prefix=("prlimit", "--core=0"))
        assert systemd.recv(100) == b"READY=1"
        with hangable(tmp_path, "file") as (path, hung):
            rig.export("sick", rig.bdev("sick", "uring", filename=path))
            sick = rig.connect("sick")
            with hung():
                hang(rig, sick, "sick", 1)
                wait_until(lambda: "D" in rig.daemon.thread_states(), "the write to block")
                rig.daemon.process.send_signal(death)
                key, _, pid = systemd.recv(100).decode().partition("=")
                assert key == "MAINPID"
                assert Path(f"/proc/{pid}/comm").read_text() == "ringway-sweeper\n"
                assert systemd.recv(100) == b"BARRIER=1"
                assert not is_readable(sick, 0)
                assert rig.daemon.process.poll() is None
            assert is_readable(sick, DEADLINE)
            assert rig.daemon.wait() == -death


@file_kinds
@backings
def test_many_hung_disks_leave_room_for_another(rig, kind, backing):
    """More requests than a libaio context holds, and than io_uring has workers for."""
    count = 18 if backing == "file" else 10
    with freezable_file_system(rig.folder, 24 * MIB) as (mount, frozen), ExitStack() as stack:
        disks = {}
        for name in (f"sick{n}" for n in range(count)):
            (path := mount / name).write_bytes(bytes(MIB))
            path = stack.enter_context(loop_device(path)) if backing == "device" else path
            rig.export(name, rig.bdev(name, kind, filename=str(path)))
            disks[name] = rig.connect(name)
        rig.serve("well", kind)
        with frozen():
            stuck = {name: hang(rig, disk, name, 120) for name, disk in disks.items()}
            use(rig, "well")
        for name, disk in disks.items():
            disk.finish(stuck[name])
        rig.clear()


@file_kinds
def test_a_stop_takes_back_what_the_kernel_has_not_seen(rig, kind, packed):
    with hangable(rig.folder, "file") as (path, hung):
        parts = rig.rpc(
            "bdev_split_create", base_bdev=rig.bdev("base", kind, filename=path), split_count=2
        )
        rig.export("first", parts[0])
        rig.export("second", parts[1])
        first, second = rig.connect("first"), rig.connect("second", packed=packed)
        with hung():
            stuck = hang(rig, first, "base", 64)
            behind = hang(rig, second, "base", 4)
            assert second.stop_queue(0) & 0x7FFF == 0
            assert not second.reap()
        first.finish(stuck)
        assert Path(path).read_bytes()[MIB // 2 :] == bytes(MIB // 2)
        second.start_queue(0)
        second.finish(behind)
        assert second.read(48, 4 * KIB) == OLD
        rig.clear()


def test_a_read_only_file_waits_for_the_last_process_of_the_same_daemon(start_rig, tmp_path):
    """That one's reads could still land in a guest's memory. The open file stands in for them."""
    rig = start_rig()
    options = {"filename": str(rig.file("image", MIB)), "readonly": True}
    rig.bdev("first", "uring", **options)
    rig.bdev("second", "uring", **options)
    start_rig().bdev("elsewhere", "uring", **options)
    number = rig.daemon.descriptors_for(options["filename"])[0]
    with borrowed_descriptor(rig.daemon.pid, number):
        rig.daemon.kill()
        rig.daemon.start()
        with refused(-errno.EBUSY, "locked"):
            rig.bdev("first", "uring", **options)
    rig.bdev("first", "uring", **options)


@contextmanager
def borrowed_descriptor(pid, number):
    pidfd_getfd = 438
    process = os.pidfd_open(pid)
    copy = ctypes.CDLL(None).syscall(pidfd_getfd, process, number, 0)
    os.close(process)
    if copy < 0:
        pytest.skip("cannot borrow a descriptor of the daemon")
    try:
        yield
    finally:
        os.close(copy)
