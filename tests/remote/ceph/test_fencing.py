"""Who may write to an image. These images lack librbd's own lock, unless they say otherwise."""

import json
from datetime import date
from signal import SIGSTOP

import pytest

from remote.ceph.cluster import WATCH_TIMEOUT
from remote.ceph.steps import RECOVERY, reset, serve, state_of, stopped, wait_restored, writes_held
from support.blk import IOERR, OK, Op
from support.rig import refused
from support.waiting import wait_until

OLD, NEW = b"o" * 4096, b"n" * 4096


@pytest.mark.parametrize("shared", [False, True], ids=["exclusive", "shared"])
def test_a_predecessor_that_wakes_up_cannot_write(start_rig, cluster, new_image, shared):
    image, old, new = new_image(plain=True), start_rig(), start_rig(start=False)
    serve(old, image, shared=shared)
    old_disk = old.connect()
    old_disk.verify()
    (address,) = cluster.watchers(image["rbd_name"])
    with stopped(old.daemon.process):
        stale = old_disk.submit(Op.WRITE, 0, OLD)
        # The same RPC socket makes it the successor.
        old.daemon.rpc_socket.rename(old.daemon.dir / "old.sock")
        new.daemon.rpc_socket.symlink_to(old.daemon.rpc_socket)
        new.daemon.restart("-r", old.daemon.rpc_socket)
        serve(new, image, shared=shared)
        new_disk = new.connect()
        new_disk.write(0, NEW)
        assert address in cluster.blocklist()
    assert old_disk.wait(stale).status == IOERR
    assert state_of(old) == "fenced"
    assert old_disk.run(Op.WRITE, 0, OLD).status == IOERR
    assert new_disk.read(0, 4096) == NEW
    assert state_of(new) == "ready"


@pytest.mark.parametrize("plain", [True, False], ids=["plain", "with-librbd-lock"])
def test_requests_survive_a_kill(host, cluster, new_image, plain):
    image = new_image(plain=plain)
    serve(host, image)
    disk = host.connect()
    disk.verify()
    (address,) = cluster.watchers(image["rbd_name"])
    with cluster.frozen():
        write = disk.submit(Op.WRITE, 0, OLD)
        host.settle()
        host.daemon.kill()
    host.daemon.start()
    wait_restored(host)
    disk.reconnect()
    disk.finish([write])
    assert disk.read(0, 4096) == OLD
    assert (cluster.blocklist()[address] - date.today()).days >= 29
    assert not any(words in host.daemon.log() for words in ("ends early", "cannot tell"))


def test_an_image_is_shared_only_by_daemons_that_all_say_so(start_rig, cluster, new_image):
    image, first, second = new_image(plain=True), start_rig(), start_rig()
    fenced = cluster.blocklist()
    for held_shared, wanted_shared in ((False, False), (False, True), (True, False)):
        first.rpc("bdev_rbd_create", name="disk", **image, shared=held_shared)
        with refused(-16, "locked by the daemon on host"):
            second.rpc("bdev_rbd_create", **image, shared=wanted_shared)
        with refused(-16, "another bdev of this daemon"):
            first.rpc("bdev_rbd_create", **image, shared=held_shared)
        first.rpc("bdev_rbd_delete", name="disk")

    for rig in (first, second):
        serve(rig, image, shared=True)
    disks = [first.connect(), second.connect()]
    for turn in range(4):
        disk = disks[turn % 2]
        assert disk.read(0, 512) == bytes([turn]) * 512
        disk.write(0, bytes([turn + 1]) * 512)
        reset(disk)
    assert cluster.blocklist() == fenced
    assert "waits for its turn" not in first.daemon.log() + second.daemon.log()


def test_a_silent_host_is_waited_for_and_then_fenced(start_rig, cluster, new_image):
    """It has a shared image whose VM has left it, an exclusive one, and one that stays its own."""
    left, taken, kept = (new_image(plain=True) for _ in range(3))
    silent, other = start_rig(), start_rig()
    for rig in (silent, other):
        serve(rig, left, "left", shared=True)
    serve(silent, taken, "taken")
    serve(silent, kept, "kept")
    disks = {name: silent.connect(name) for name in ("left", "taken", "kept")}
    disks["left"].verify()
    with cluster.frozen():
        disks["left"].submit(Op.WRITE, 0, OLD)
        silent.settle()
        reset(disks["left"])
        silent.daemon.process.send_signal(SIGSTOP)
    with stopped(silent.daemon.process):
        arrived = other.connect("left")
        write = arrived.submit(Op.WRITE, 0, NEW)
        with refused(-16, "lapses"):
            other.rpc("bdev_rbd_create", **taken)
        assert not arrived.is_done(write)
        wait_until(lambda: arrived.is_done(write), "the turn", WATCH_TIMEOUT + RECOVERY)
        assert write.status == OK
        serve(other, taken, "taken")
        other.connect("taken").write(0, NEW)

    assert disks["taken"].run(Op.WRITE, 0, OLD).status == IOERR
    disks["kept"].verify()
    reset(arrived)
    assert disks["left"].read(0, 4096) == NEW
    states = [state_of(silent, f"{name}-disk") for name in disks]
    assert states == ["ready", "fenced", "ready"]


def test_a_connection_that_is_blocklisted_by_mistake_is_replaced(host, cluster, new_image):
    image = new_image()
    serve(host, image)
    disk = host.connect()
    disk.write(0, OLD)
    (address,) = cluster.watchers(image["rbd_name"])
    cluster.run("ceph", "osd", "blocklist", "add", address)
    wait_until(lambda: not cluster.watchers(image["rbd_name"]), "the OSD to know")
    disk.write(8, NEW)
    assert disk.read(0, 8192) == OLD + NEW
    assert cluster.watchers(image["rbd_name"]) not in ([], [address])


def test_nothing_overtakes_a_write_that_was_cut_off(host, cluster, new_image):
    image = new_image()
    serve(host, image)
    disk = host.connect()
    with writes_held(cluster, image):
        disk.submit(Op.WRITE, 0, OLD)
        assert disk.read(0, 4096) == bytes(4096)
        reset(disk)
        read = disk.submit(Op.READ, 0, read=4096)
        cluster.watchers(image["rbd_name"])  # which takes longer than a read would
        assert not disk.is_done(read)
    assert disk.wait(read).data == OLD


def test_a_sharer_without_the_turn_does_not_hold_librbds_lock(host, cluster, new_image):
    """Or another host's librbd could blocklist it for an hour, which no fence can make longer."""
    image = new_image()

    def locks():
        name = f"{image['pool_name']}/{image['rbd_name']}"
        return json.loads(cluster.run("rbd", "lock", "ls", "--format=json", name))

    serve(host, image, shared=True)
    host.rpc("bdev_rbd_resize", name="vm0-disk", new_size=32)
    assert not locks()
    disk = host.connect()
    for data in (OLD, NEW):
        disk.write(0, data)
        assert locks()
        reset(disk)
        wait_until(lambda: not locks(), "librbd's lock to be released")
    assert disk.read(0, 4096) == NEW


def test_a_fence_that_ends_early_is_warned_of(host, cluster, new_image):
    image = new_image(plain=True)
    serve(host, image)
    (address,) = cluster.watchers(image["rbd_name"])
    host.daemon.kill()
    cluster.run("ceph", "osd", "blocklist", "add", address)
    host.daemon.start()
    wait_restored(host)
    assert (cluster.blocklist()[address] - date.today()).days <= 1
    wait_until(lambda: "its fence ends early" in host.daemon.log(), "the warning")
