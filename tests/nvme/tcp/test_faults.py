"""Targets that go away, hang or break the protocol."""

import errno
import struct
import time

import pytest

from nvme.tcp.steps import (
    SETTLE_S,
    A,
    B,
    attach,
    drive,
    health,
    keep_write,
    note_writes,
    once,
    serve,
    wait_failure,
    wait_state,
)
from remote.ceph.steps import reset
from support.blk import IOERR, Op
from support.memory import MIB
from support.nvme_tcp import (
    C2H_DATA,
    LAST,
    R2T,
    RESPONSE,
    SUCCESS,
    TERMINATE,
    Namespace,
    completion,
    pdu,
    transfer,
)
from support.rig import refused
from support.waiting import wait_until

ANA_INACCESSIBLE = 0x302


def damaged(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


# Each answers a read of 4 KiB, given its id.
LIES = {
    "not in flight": lambda n: pdu(RESPONSE, completion(n + 256)),
    "before all data": lambda n: pdu(RESPONSE, completion(n)),
    "before all data had": lambda n: pdu(C2H_DATA, transfer(n, 0, 8), A[:8], flags=LAST | SUCCESS),
    "sent data out": lambda n: pdu(C2H_DATA, transfer(n, 0, 4100), A + b"over"),
    "sent data out of": lambda n: pdu(C2H_DATA, transfer(n, 2**32 - 4, 8), A[:8]),
    "malformed data": lambda n: pdu(C2H_DATA, transfer(n, 0, 4096), A[:8]),
    "malformed PDU": lambda n: b"HTTP/1.1 400 Bad Request\r\n\r\n",
    "out of turn": lambda n: pdu(R2T, transfer(n, 0, 4096)),
    "over a header digest": lambda n: pdu(TERMINATE, struct.pack("<H14x", 3)),
}


def test_lies_cost_only_the_connection(rig, target):
    disk = serve(rig, target)
    for count, (words, lie) in enumerate(LIES.items(), 1):
        disk.write(0, B)
        start = len(rig.daemon.log())
        once(target, "on_command", lambda c, command, _, lie=lie: c.send_raw(lie(command.id)))
        assert disk.read(0, 4096) == B
        wait_until(lambda count=count: drive(rig)["resets"] == count, "the count")
        assert words in rig.daemon.log()[start:]


def test_a_target_gets_no_memory_beyond_a_write(rig, target):
    disk = serve(rig, target)
    once(target, "on_capsule", lambda c, command: c.send(R2T, transfer(command.id, 0, 8196)))
    disk.write(0, A * 2)
    assert "asked for data out of range" in rig.daemon.log()


@pytest.mark.parametrize(("at", "resets"), [(20, 1), (100, 0)], ids=["header", "data"])
def test_digests_catch_damage(rig, target, at, resets):
    disk = serve(rig, target, hdgst=True, ddgst=True)
    disk.write(0, A)

    def answer(connection, command, _):
        whole = pdu(C2H_DATA, transfer(command.id, 0, 4096), B, flags=LAST | SUCCESS, digests=3)
        connection.send_raw(damaged(whole, at))

    once(target, "on_command", answer)
    assert disk.read(0, 4096) == A
    wait_until(lambda: drive(rig)["resets"] == resets, "the count")


@pytest.mark.parametrize("how", ["closed", "silent"])
def test_requests_wait_for_a_target_that_is_away(rig, target, how):
    disk = serve(rig, target)
    disk.write(0, A)
    if how == "closed":
        target.down()
    else:
        target.awake.clear()
    wait_failure(rig, "target 127.0.0.1")
    wait_state(rig, "reconnecting")
    assert health(rig) == ("hung", "target_away")
    waiting = [disk.submit(Op.WRITE, 8, B), disk.submit(Op.READ, 0, read=4096)]
    rig.settle()
    with refused(-errno.ENOTCONN, "not connected"):
        rig.rpc("bdev_nvme_get_controller_health_info", name="far")
    target.up()
    target.awake.set()
    rig.rpc("bdev_nvme_reset_controller", name="far")
    disk.finish(waiting)
    assert (waiting[1].data, target.namespaces[1].data[4096:8192]) == (A, B)
    assert health(rig) == ("ok", None)


def test_a_write_is_sent_again_only_when_the_old_one_cannot_land(rig, target, start_target):
    second = start_target(target.namespaces)
    disk = serve(rig, target)
    attach(rig, second)
    assert drive(rig)["settle_ms"] == 801
    first, land = keep_write(target, disk)
    writes, lost = note_writes(second), time.monotonic()
    target.down()
    # Other requests go on meanwhile.
    disk.write(8, B)
    assert drive(rig)["trid"]["trsvcid"] == str(second.port)
    land()
    disk.finish([first])
    assert writes[0] < writes[1] >= lost + SETTLE_S
    assert [command.d10 for command in second.commands] == [8, 0]


def test_the_wait_follows_what_the_target_states(rig, start_target):
    attach(rig, start_target(keep_alive_step=30, quiesce_ms=700))
    assert drive(rig)["settle_ms"] == 2 * 3000 + 700
    with refused(-errno.ENOTSUP, "to give up a lost connection"):
        attach(rig, start_target(keep_alive_step=60000), "slow")


def test_a_vm_stops_once_its_write_cannot_land(rig, target):
    disk = serve(rig, target)
    keep_write(target, disk)
    lost = time.monotonic()
    target.down()
    wait_state(rig, "reconnecting")
    disk.submit(Op.READ, 0, read=MIB)
    rig.settle()
    reset(disk)
    assert time.monotonic() >= lost + SETTLE_S
    target.up()
    rig.rpc("bdev_nvme_reset_controller", name="far")
    assert disk.read(0, 4096) == bytes(4096)


def test_a_vm_stops_though_each_try_ends_the_connection(rig, target):
    disk = serve(rig, target)
    target.on_command = lambda connection, *_: connection.hang_up() or True
    disk.submit(Op.WRITE, 0, A)
    wait_until(lambda: target.commands, "the first try")
    reset(disk)
    assert "put back into its ring" in rig.daemon.log()


def test_a_command_that_hangs_is_tried_again_and_then_fails(rig, target):
    disk = serve(rig, target)
    rig.rpc("bdev_nvme_set_options", action_on_timeout="reset", timeout_us=200_000)
    rig.rpc("bdev_nvme_set_options", bdev_retry_count=1)
    target.on_command = lambda *_: True
    assert disk.run(Op.READ, 0, read=512).status == IOERR
    assert len(target.commands) == drive(rig)["timeouts"] == 2


def test_requests_fail_fast_and_then_the_controller_goes(rig, target):
    disk = serve(rig, target, fast_io_fail_timeout_sec=1, ctrlr_loss_timeout_sec=2)
    lost = time.monotonic()
    target.down()
    assert disk.run(Op.READ, 0, read=512).status == IOERR
    assert time.monotonic() >= lost + 1
    wait_until(lambda: rig.rpc("state_get_missing"), "the controller to go")
    assert time.monotonic() >= lost + 2
    assert "farn1" not in rig.bdev_names()
    target.up()
    wait_until(lambda: not rig.rpc("state_get_missing"), "the controller to come back")
    disk.verify()


def test_a_failing_controller_recovers(rig, target):
    disk = serve(rig, target, fast_io_fail_timeout_sec=1)
    target.down()
    wait_state(rig, "failed")
    assert health(rig) == ("failed", "target_away")
    with refused(-errno.ECONNRESET, target.port):
        rig.rpc("bdev_nvme_reset_controller", name="far")
    target.up()
    rig.rpc("bdev_nvme_reset_controller", name="far")
    disk.verify()


def test_a_path_that_does_not_serve_is_left(rig, target, start_target):
    second = start_target(target.namespaces)
    disk = serve(rig, target, other_paths=[second.path])
    target.on_command = lambda c, command, _: c.respond(command, ANA_INACCESSIBLE) or True
    disk.verify()
    assert (len(target.commands), len(second.commands)) == (1, 2)


@pytest.mark.parametrize("named", [True, False])
def test_other_storage_is_never_taken_for_the_old(rig, start_target, named):
    target = start_target({1: Namespace(named=named)})
    other = start_target({1: Namespace(named=named)}, serial=target.serial if named else "MOCK2")
    words = "other storage" if named else "another serial number"
    disk = serve(rig, target)
    with refused(-errno.ENODEV, words):
        attach(rig, other)

    own = target.namespaces, target.serial
    target.namespaces, target.serial = other.namespaces, other.serial
    target.hang_up()
    wait_failure(rig, words)
    write = disk.submit(Op.WRITE, 0, A)
    rig.settle()
    target.namespaces, target.serial = own
    rig.rpc("bdev_nvme_reset_controller", name="far")
    disk.finish([write])
    assert A not in other.namespaces[1].data


def test_a_starting_target_gets_time_to_show_all_namespaces(rig, start_target):
    target = start_target({1: Namespace(), 2: Namespace()})
    disk = serve(rig, target)
    del target.namespaces[2]
    lost = time.monotonic()
    target.hang_up()
    wait_failure(rig, "does not have namespace 2")
    disk.verify()
    assert time.monotonic() >= lost + 2 * SETTLE_S
    wait_until(lambda: rig.bdev_names() == ["farn1"], "its bdev to go")


def test_detaching_does_not_wait_for_the_target(rig, target):
    disk = serve(rig, target)
    target.down()
    wait_state(rig, "reconnecting")
    waiting = disk.submit(Op.READ, 0, read=512)
    rig.rpc("bdev_nvme_detach_controller", name="far", force=True)
    assert disk.wait(waiting).status == IOERR
