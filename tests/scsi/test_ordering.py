"""Commands that wait for others: atomic writes and task management, across queues and VMs."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from ringway.errors import RpcError
from support.rig import CPUS
from support.scsi import (
    BLOCK,
    CONTROL_QUEUE,
    GOOD,
    HEADER_BYTES,
    MISCOMPARE,
    REQUEST_QUEUE,
    Action,
    Function,
    Response,
    address,
    cdb16,
)
from support.waiting import DEADLINE

ZEROS, A, B = (bytes([byte]) * BLOCK for byte in (0, 0x0F, 0xF0))


def test_a_counter_loses_no_increment(scsi, rig):
    rig.bdev("disk", "uring")
    racers = [(initiator, queue) for initiator in scsi.share(3) for queue in range(2)]
    wins = 0
    for count in range(40):
        old, new = (struct.pack("<Q", n).ljust(BLOCK, b"\0") for n in (count, count + 1))
        sent = [(who, who.submit(cdb16(0x89, 9, 1), old + new, queue=q)) for who, q in racers]
        outcomes = [who.wait(command).outcome for who, command in sent]
        assert outcomes.count(MISCOMPARE) == len(racers) - 1
        wins += outcomes.count(GOOD)
    assert wins == 40
    assert racers[0][0].read(9) == new


@pytest.mark.parametrize("queue", [0, 1])
@pytest.mark.parametrize(("opcode", "data"), [(0x89, ZEROS + A), (0x8B, A)], ids=["compare", "or"])
def test_a_plain_write_cannot_get_inside_an_atomic_one(scsi, opcode, data, queue):
    fault = scsi.faulty_bdev()
    first, second = scsi.share()
    fault.set(hold=["read"])
    atomic = first.submit(cdb16(opcode, 7, 1), data)
    fault.wait_held(1)
    plain = second.begin_write(6, B + B, queue=queue)
    assert second.write(8, B, queue=queue) == GOOD
    assert not second.is_done(plain)
    fault.release()
    assert (first.wait(atomic).outcome, second.wait(plain).outcome) == (GOOD, GOOD)
    assert first.read(7) == B


@pytest.mark.parametrize("queue", [0, 1])
def test_a_comparison_waits_for_a_write_under_way(scsi, queue):
    fault = scsi.faulty_bdev()
    first, second = scsi.share()
    fault.set(hold=["write"])
    second.begin_write(7, B, queue=queue)
    fault.wait_held(1)
    reads = fault["read"]
    atomic = first.submit(cdb16(0x89, 7, 1), ZEROS + A)
    scsi.settle()
    assert fault["read"] == reads
    fault.release()
    assert first.wait(atomic).outcome == MISCOMPARE


@pytest.mark.parametrize(
    ("function", "attentions"),
    [
        (Function.ABORT_TASK, []),
        (Function.ABORT_TASK_SET, []),
        (Function.CLEAR_TASK_SET, []),
        (Function.NEXUS_RESET, [(6, 0x29, 7)]),
        (Function.LUN_RESET, [(6, 0x29, 3)]),
    ],
)
def test_task_management_answers_after_the_commands(scsi, function, attentions):
    fault = scsi.faulty_bdev()
    initiator, other = scsi.share()
    for queue in range(2):
        fault.set(hold=["write"])
        write = initiator.begin_write(0, A, queue=queue)
        fault.wait_held(1)
        request = initiator.begin_manage(function, write.tag)
        scsi.settle()
        assert not initiator.is_done(request)
        fault.release()
        assert initiator.wait(request).answer == b"\0"
        assert initiator.is_done(write)
        assert initiator.attentions() == attentions
        assert other.attentions() == (attentions if function == Function.LUN_RESET else [])


def stuck_write(scsi, where, **options):
    """A write to LUN 0 that cannot start until the returned fault, that of LUN 1, is released."""
    fault = scsi.faulty_bdev("slow")
    initiator = scsi.serve(scsi.rig.bdev("disk"), ring_size=2048, **options)
    scsi.add("slow", lun=1)
    for lun in range(2):
        initiator.attentions(at=(0, lun))
    fault.set(hold=["write"])
    # Either 256 requests are in flight, or two long lists leave no room for a third.
    count, pieces = (256, 1) if where == "ring" else (2, 3072)
    data = A * 6
    shape = {"out_sizes": [HEADER_BYTES] + [len(data) // pieces] * pieces, "indirect": True}
    for _ in range(count):
        initiator.begin_write(0, data, at=(0, 1), **shape)
    fault.wait_held(count)
    return initiator, fault, initiator.begin_write(0, data, **shape)


@pytest.mark.parametrize("where", ["ring", "blocked"])
def test_task_management_waits_for_commands_that_have_not_started(scsi, packed, where):
    initiator, fault, write = stuck_write(scsi, where, packed=packed)
    functions = (Function.ABORT_TASK, Function.ABORT_TASK_SET)
    requests = [initiator.begin_manage(function, write.tag) for function in functions]
    scsi.settle()
    assert not any(map(initiator.is_done, [write, *requests]))
    fault.release()
    for request in requests:
        assert initiator.wait(request).answer == b"\0"
        assert initiator.is_done(write)
    assert write.outcome == GOOD


def test_a_stop_fails_task_management_that_still_waits_for_a_ring(scsi):
    initiator, _, write = stuck_write(scsi, "ring")
    abort = initiator.begin_manage(Function.ABORT_TASK, write.tag)
    scsi.settle()
    initiator.stop_queue(CONTROL_QUEUE)
    assert initiator.poll(abort).answer[0] == Response.FAILURE


@pytest.mark.skipif(len(CPUS) < 2, reason="a move needs two reactors")
def test_task_management_waits_for_a_queue_that_is_moving(scsi, rig):
    fault = scsi.faulty_bdev()
    (initiator,) = scsi.share(1)
    fault.set(hold=["read"])
    initiator.submit(cdb16(0x88, 0, 1), read=BLOCK)
    fault.wait_held(1)
    with ThreadPoolExecutor() as pool:
        params = {"ctrlr": "vm0", "queue": REQUEST_QUEUE, "lcore": CPUS[1]}
        move = pool.submit(rig.rpc, "vhost_move_queue", **params)
        # The move cannot end while the read is held, and from its start nothing is taken.
        while not move.done():
            write = initiator.begin_write(1, A)
            assert initiator.manage(Function.ABORT_TASK, write.tag) == Response.OK
            assert initiator.is_done(write)
        assert isinstance(move.exception(), RpcError)


def test_queries_and_aborts_concern_only_their_own_commands(scsi):
    fault = scsi.faulty_bdev()
    initiator, other = scsi.share()
    fault.set(hold=["write"])
    write = initiator.begin_write(0, A, queue=1)
    fault.wait_held(1)
    assert initiator.manage(Function.QUERY_TASK, write.tag) == Response.SUCCEEDED
    assert initiator.manage(Function.QUERY_TASK_SET) == Response.SUCCEEDED
    for function in (Function.QUERY_TASK, Function.ABORT_TASK):
        assert initiator.manage(function, write.tag + 1) == Response.OK
    for function in (Function.QUERY_TASK_SET, Function.ABORT_TASK, Function.NEXUS_RESET):
        assert other.manage(function, write.tag) == Response.OK
    assert not initiator.is_done(write)


def test_bad_control_requests(scsi, rig):
    initiator = scsi.serve(rig.bdev("disk"))
    assert initiator.manage(Function.CLEAR_ACA) == initiator.manage(99) == Response.REJECTED
    assert initiator.manage(Function.LUN_RESET, at=(1, 0)) == Response.BAD_TARGET
    assert initiator.manage(Function.LUN_RESET, at=(0, 1)) == Response.INCORRECT_LUN
    for sent in (bytes(23), b"\7" + bytes(23)):
        assert initiator.wait(initiator.control(sent)).answer[0] == Response.FAILURE
    subscription = struct.pack("<I8sI", 2, address(0, 0), 0x7E)
    assert initiator.wait(initiator.control(subscription, 5)).answer == bytes(5)


@pytest.mark.parametrize("ending", ["stop", "disconnect", "remove", "delete"])
def test_an_end_while_commands_wait_for_each_other(scsi, rig, ending):
    fault = scsi.faulty_bdev()
    first, second = scsi.share()
    fault.set(hold=["write"])
    second.begin_write(0, B, queue=1)
    fault.wait_held(1)
    waiting = [first.submit(cdb16(0x89, 0, 1), B + A)]
    scsi.settle()
    waiting += [first.begin_write(0, A, queue=1), first.begin_reserve_out(Action.REGISTER, 0, 1)]
    abort = first.begin_manage(Function.ABORT_TASK_SET)
    scsi.settle()
    if ending == "stop":
        first.begin_stop(CONTROL_QUEUE)
    elif ending == "disconnect":
        first.disconnect()
    # A removal holds the control lock as it waits, so this cannot come later.
    fault.release()
    if ending == "remove":
        scsi.remove()
    elif ending == "delete":
        rig.rpc("test_fault_delete", name="disk", force=True)
    elif ending == "stop":
        first.finish_stop(CONTROL_QUEUE)
    else:
        rig.wait_sessions(0)
    assert [first.poll(command).outcome for command in waiting] == [GOOD] * 3
    assert first.poll(abort).answer == b"\0"
    assert second.outcome(bytes(6)) == (Response.BAD_TARGET if ending == "delete" else GOOD)


@pytest.mark.parametrize("ending", ["stop", "remove"])
def test_an_end_does_not_wait_for_a_rate_limit(scsi, rig, ending):
    """At this limit the reads would take minutes. They are not those of the queue that stops."""
    first, second = scsi.share(bdev=rig.bdev("disk", "null", 64 << 20))
    rig.rpc("bdev_set_qos_limit", name="disk", rw_mbytes_per_sec=1)
    big = second.prepare(cdb16(0x88, 0, 8192), read=8192 * BLOCK)
    for _ in range(40):
        second.send(big)
    scsi.settle()
    reset = first.begin_manage(Function.CLEAR_TASK_SET)
    scsi.settle()
    assert not first.is_done(reset)
    with ThreadPoolExecutor() as pool:
        end = (first.stop_queue, CONTROL_QUEUE) if ending == "stop" else (scsi.remove, 0, "vm1")
        pool.submit(*end).result(DEADLINE)
    assert first.poll(reset).answer == b"\0"
    if ending == "stop":
        # Or a guest could get round its limit, by doing this again and again.
        first.start_queue(CONTROL_QUEUE)
        again = first.begin_manage(Function.QUERY_TASK_SET)
        scsi.settle()
        assert not first.is_done(again)
        rig.rpc("bdev_set_qos_limit", name="disk", rw_mbytes_per_sec=0)
        first.poll(again)


def test_a_stop_does_not_wait_for_a_throttled_borrower_of_the_buffer(scsi, rig):
    first, second = scsi.share(bdev=rig.bdev("disk", "null", 64 << 20))
    rig.rpc("bdev_set_qos_limit", name="disk", rw_mbytes_per_sec=1)
    for _ in range(3):
        second.submit(cdb16(0x8F, 0, (64 << 20) // BLOCK))
    scsi.settle()
    same = first.submit(cdb16(0x93, 0, 1), A)
    scsi.settle()
    assert not first.is_done(same)
    first.stop_queue(REQUEST_QUEUE)
    assert first.poll(same).outcome == GOOD


def test_commands_stay_atomic_as_their_queue_moves(scsi, rig, packed):
    initiator = scsi.serve(rig.bdev("disk"), packed=packed)
    for cpu, (old, new) in zip(CPUS[:2] * 3, [(ZEROS, A), (A, B), (B, A)], strict=False):
        racers = [initiator.submit(cdb16(0x89, 0, 1), old + new) for _ in range(16)]
        rig.rpc("vhost_move_queue", ctrlr="vm0", queue=REQUEST_QUEUE, lcore=cpu)
        outcomes = [initiator.wait(racer).outcome for racer in racers]
        assert outcomes == [GOOD] + [MISCOMPARE] * 15


def test_task_management_waits_for_queues_that_are_enabled_after_its_own(scsi, packed):
    """QEMU sets every queue up, and then enables them from the control queue on."""
    initiator = scsi.serve(scsi.rig.bdev("disk"), packed=packed)
    for index in range(initiator.queues):
        initiator.enable_queue(index, False)
    write = initiator.begin_write(0, A)
    abort = initiator.begin_manage(Function.ABORT_TASK, write.tag)
    for index in range(initiator.queues):
        scsi.settle()
        assert not initiator.is_done(abort)
        initiator.enable_queue(index)
    assert initiator.wait(abort).answer == b"\0"
    assert initiator.is_done(write)
