"""Each connection waits alone, and the transport's own features."""

import os
import resource
import shutil
import socket
from contextlib import closing

import pytest

from support.blk import SECTOR, Op
from support.daemon import SANITIZER
from support.frontend import ALL_PROTOCOL
from support.memory import GIB, MIB, GuestMemory, Region
from support.rig import INVALID_PARAMS, refused
from support.vhost_user import HEADER, RESET_DEVICE, STATUS, Channel, Message, RefusedError, u64
from support.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.own_transport


def come_and_go(rig, ctrlr):
    disk = rig.connect(ctrlr)
    disk.verify()
    disk.flush()
    disk.stop_queue(0)
    disk.disconnect()


@pytest.mark.parametrize("how", ["stop", "disconnect"])
def test_a_vm_that_waits_for_its_disk_holds_no_other_up(rig, how):
    fault = rig.serve_faulty()
    rig.serve("vm1")
    stuck = rig.connect()
    fault.set(hold=["write"])
    for sector in range(32):
        stuck.submit(Op.WRITE, sector, bytes(SECTOR))
    fault.wait_held(32)
    stuck.begin_stop(0)
    if how == "disconnect":
        stuck.disconnect()
    for _ in range(3):
        come_and_go(rig, "vm1")
    rig.rpc("vhost_delete_controller", ctrlr="vm1")
    assert (fault["held"], len(rig.controller()["sessions"])) == (32, 1)


STALLS = {
    "half a header": b"\1",
    "half a message": HEADER.pack(Message.SET_FEATURES, 1, 8),
    "unread replies": HEADER.pack(Message.GET_FEATURES, 1, 0) * 2000,
}


@pytest.mark.parametrize("stall", STALLS)
def test_stalling_peers_are_waited_for_side_by_side_and_dropped(rig, stall):
    """One after the other, their deadlines would add up to more than the test's."""
    names = [f"stalled{number}" for number in range(3)]
    rig.serve()
    channels = []
    for name in names:
        rig.serve(name)
        channels += [Channel.connect(rig.daemon.socket(name)) for _ in range(16)]
    for channel in channels:
        channel.socket.send(STALLS[stall])
    come_and_go(rig, "vm0")
    wait_until(lambda: not any(rig.controller(name)["sessions"] for name in names), "the deadline")
    for channel in channels:
        channel.close()


def test_a_message_may_come_byte_by_byte(rig):
    disk = rig.disk()
    data = HEADER.pack(Message.SET_VRING_CALL, 1, 8) + u64(0)
    socket.send_fds(disk.channel.socket, [data[:1]], [disk.rings[0].call_fd])
    for byte in data[1:]:
        disk.channel.socket.send(bytes([byte]))
    disk.channel.ask_u64(Message.GET_FEATURES)
    disk.verify()


def test_descriptors_that_trickle_in_are_not_kept(rig):
    rig.serve()
    before = rig.daemon.descriptors()
    for count in (1, 8):
        with closing(Channel.connect(rig.daemon.socket("vm0"))) as channel:
            channel.ask_u64(Message.GET_FEATURES)
            for byte in HEADER.pack(Message.SET_OWNER, 1, 0)[:2]:
                socket.send_fds(channel.socket, [bytes([byte])], [0] * count)
    rig.wait_sessions(0)
    wait_until(lambda: rig.daemon.descriptors() <= before, "descriptors to be closed")


def test_a_controller_or_its_bdev_can_be_deleted_as_soon_as_the_vm_has_gone(rig):
    for round_ in range(100):
        disk = rig.disk()
        disk.verify()
        disk.disconnect()
        calls = [
            ("vhost_delete_controller", {"ctrlr": "vm0"}),
            ("bdev_malloc_delete", {"name": "vm0-disk"}),
        ]
        for method, params in calls[:: 1 if round_ % 2 else -1]:
            assert rig.rpc(method, **params) is True
        rig.disconnect()


def test_a_daemon_with_no_descriptors_left_sleeps_and_recovers(start_rig):
    rig = start_rig()
    disk = rig.disk()
    rig.serve("vm1")
    limits = resource.prlimit(rig.daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(rig.daemon.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    with closing(Channel.connect(rig.daemon.socket("vm1"))) as waiting:
        wait_until(lambda: "leaves a front end waiting" in rig.daemon.log(), "the failure")
        rig.daemon.wait_idle()
        disk.verify()
        resource.prlimit(rig.daemon.pid, resource.RLIMIT_NOFILE, limits)
        assert waiting.ask_u64(Message.GET_QUEUE_NUM) == 256


def test_a_reset_forgets_the_rings_and_keeps_the_memory(rig, packed):
    disk = rig.disk(packed=packed, protocol=ALL_PROTOCOL | RESET_DEVICE | STATUS)
    assert disk.protocol & (RESET_DEVICE | STATUS) == RESET_DEVICE | STATUS
    disk.channel.tell(Message.SET_STATUS, u64(15))
    disk.write(0, b"k" * SECTOR)
    assert disk.channel.ask_u64(Message.GET_STATUS) == 15

    disk.channel.tell(Message.RESET_DEVICE)
    ignored = disk.submit(Op.WRITE, 0, bytes(SECTOR))
    rig.settle()
    assert (disk.channel.ask_u64(Message.GET_STATUS), disk.is_done(ignored)) == (0, False)
    disk.new_ring(0)
    disk.start_queue(0)
    assert disk.read(0, SECTOR) == b"k" * SECTOR


def test_a_status_of_0_loses_no_position(rig, packed):
    """QEMU 7.2 sends it before it asks where the rings stand."""
    disk = rig.disk(packed=packed, protocol=ALL_PROTOCOL | STATUS)
    disk.verify()
    disk.channel.tell(Message.SET_STATUS, u64(0))
    assert disk.stop_queue(0) == disk.rings[0].position()


def test_256_queues(rig, packed, many_files):
    disk = rig.disk(packed=packed, queues=256, ring_size=8)
    disk.finish([disk.submit(Op.WRITE, n, bytes([n]) * SECTOR, queue=n) for n in range(256)])
    assert disk.read(0, 256 * SECTOR) == b"".join(bytes([n]) * SECTOR for n in range(256))


@pytest.mark.parametrize(("packed", "size"), [(False, 32768), (True, 32768), (True, 32767)])
def test_the_largest_rings_wrap_and_recover(start_rig, packed, size):
    rig = start_rig()
    fault = rig.serve_faulty(kind="uring")
    disk = rig.connect(packed=packed, ring_size=size, base=2 * size - 5 if packed else 0xFFFE)
    fault.set(hold=["write"])
    requests = [disk.submit(Op.WRITE, n, bytes([n]) * SECTOR) for n in range(9)]
    fault.wait_held(9)
    rig.daemon.kill()
    rig.daemon.start()
    rig.serve(kind="uring")
    disk.reconnect()
    disk.finish(requests)
    assert disk.read(0, 9 * SECTOR) == b"".join(bytes([n]) * SECTOR for n in range(9))


def test_rings_past_a_disk_s_allowance_do_not_start(rig):
    rig.serve()
    memory = GuestMemory(Region(0, 32 * MIB), Region(GIB, MIB))
    disk = rig.connect(queues=17, ring_size=32768, memory=memory)
    assert rig.controller()["sessions"][0]["running_queues"] == 16
    disk.verify()


@pytest.mark.skipif(SANITIZER == "tsan", reason="ThreadSanitizer leaves no room to map 9 TiB")
def test_one_controller_s_connections_cannot_take_all_addresses(rig):
    rig.serve(shared=True)
    vast = [GuestMemory(Region(0, MIB), Region(GIB, 9 << 40)) for _ in range(3)]
    for memory in vast[:2]:
        rig.connect(memory=memory).verify()
    with pytest.raises(RefusedError):
        rig.connect(memory=vast[2])


def accept_as(rig, listener, **options):
    disk = rig.frontend(**options)
    disk.channel = Channel(listener.accept()[0])
    disk.negotiate()
    disk.start()
    return disk


def test_a_client_connects_when_it_can_and_again_after_either_side_has_gone(start_rig, tmp_path):
    rig = start_rig("--state-dir", tmp_path / "state")
    path = str(rig.daemon.dir / "qemu.sock")
    rig.serve(kind="uring", connect_to=path)
    assert [rig.controller()[key] for key in ("socket", "client", "sessions")] == [path, True, []]
    assert not list(rig.daemon.socket_dir.iterdir())

    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        listener.settimeout(DEADLINE)
        first = accept_as(rig, listener)
        first.write(0, b"c" * SECTOR)
        first.disconnect()
        second = accept_as(rig, listener)
        assert second.read(0, SECTOR) == b"c" * SECTOR
        rig.daemon.restart()
        with pytest.raises(RefusedError):
            second.channel.receive()
        assert accept_as(rig, listener).read(0, SECTOR) == b"c" * SECTOR
    rig.disconnect()
    rig.rpc("vhost_delete_controller", ctrlr="vm0")
    assert os.path.exists(path)


def test_a_client_s_path_is_checked(rig):
    rig.serve()
    rig.bdev("disk")
    for path, code, word in (
        ("relative.sock", INVALID_PARAMS, "absolute"),
        ("/" + "x" * 107, INVALID_PARAMS, "too long"),
        (str(rig.daemon.socket("vm0")), -17, "vm0"),
    ):
        with refused(code, word):
            rig.export("vm1", "disk", connect_to=path)


def test_the_other_transport_is_a_program_of_its_own(start_daemon):
    daemon = start_daemon("--transport", "dpdk", start=False)
    daemon.program = shutil.copy(daemon.program, daemon.dir)
    assert "ringway-dpdk" in daemon.refusal()
    assert "'own' or 'dpdk'" in start_daemon("--transport", "x", start=False).refusal()
    running = start_daemon("--transport", "own")
    with open(f"/proc/{running.pid}/maps") as maps:
        assert "librte" not in maps.read()
