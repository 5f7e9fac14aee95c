"""I/O on targets that keep to the protocol, each in its own way."""

import os
import socket

import pytest

from nvme.tcp.steps import SIZES, A, attach, drive, exercise, once, serve
from support.blk import IOERR, Op
from support.memory import MIB
from support.nvme_tcp import DISCARD, FINAL, FLUSH, READ, WRITE, WRITE_ZEROES
from support.rig import CPUS
from support.waiting import wait_until

FUA = 1 << 30
LOG_ALL = 1 << 26


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"capsule_bytes": 0, "pdu_bytes": 4096, "r2t_bytes": 10240},
        {"capsule_bytes": MIB, "alignment": 128, "padding": 100, "omits_responses": True},
        {"entries": 2, "transfer_shift": 3, "optional_commands": 0, "alignment": 20},
    ],
    ids=["plain", "r2t", "in-capsule", "meagre"],
)
def test_every_operation_and_size(rig, start_target, settings):
    target = start_target(**settings)
    disk = serve(rig, target)
    assert disk.offered & LOG_ALL, "other hosts can reach it, so its VM may migrate"
    assert exercise(disk) == target.namespaces[1].data[1536 : 1536 + MIB]
    optional = {WRITE_ZEROES, DISCARD} if target.optional_commands else set()
    assert {command.opcode for command in target.commands} == {READ, WRITE, FLUSH} | optional
    for size in SIZES:
        disk.verify(8, size)
    assert drive(rig)["resets"] == 0


@pytest.mark.parametrize(("hdgst", "ddgst"), [(True, False), (False, True), (True, True)])
def test_digests(rig, start_target, hdgst, ddgst):
    target = start_target(pdu_bytes=20480, alignment=16)
    disk = serve(rig, target, hdgst=hdgst, ddgst=ddgst)
    assert {each.digests for each in target.connections} == {hdgst + 2 * ddgst}
    disk.verify()
    exercise(disk, 1 << 16)


def test_buffers_in_many_odd_pieces(rig, target):
    disk = serve(rig, target)
    data, pieces = os.urandom(1 << 16), [1, *[661] * 99, 96]
    disk.write(0, data, out_sizes=[16, *pieces], skew=3, indirect=True)
    assert target.namespaces[1].data[: 1 << 16] == data
    assert disk.read(0, 1 << 16, in_sizes=[*pieces, 1], skew=5, indirect=True) == data


def test_answers_that_come_byte_by_byte(rig, target):
    disk = serve(rig, target, hdgst=True, ddgst=True)
    (connection,) = [each for each in target.connections if each.queue]
    whole = connection.send_raw

    def dribble(data):
        for at in range(len(data)):
            whole(data[at : at + 1])
            if at < 30 or at > len(data) - 6:
                rig.daemon.wait_idle()

    connection.send_raw = dribble
    disk.verify(size=512)


def test_a_full_socket_and_a_full_queue(rig, start_target):
    target = start_target(entries=33, capsule_bytes=MIB)
    rig.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=0)
    disk = serve(rig, target)
    for connection in target.connections:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
    blocks = [os.urandom(1 << 17) for _ in range(32)]
    target.awake.clear()
    writes = [disk.submit(Op.WRITE, at * 256, data) for at, data in enumerate(blocks)]
    writes += [disk.submit(Op.FLUSH) for _ in range(4)]
    rig.settle()
    target.awake.set()
    disk.finish(writes)
    assert target.namespaces[1].data == b"".join(blocks)


def test_each_reactor_has_a_connection(start_rig, target):
    rig = start_rig("-m", str(CPUS[:2]).replace(" ", ""))
    rig.export("vm0", attach(rig, target)[0])
    disk, used = rig.connect(queues=2), set()
    target.on_command = lambda connection, *_: used.add(connection.queue)
    for queue, cpu in enumerate(CPUS[:2]):
        rig.rpc("vhost_move_queue", ctrlr="vm0", queue=queue, lcore=cpu)
        disk.verify(queue=queue)
    assert used == set(range(1, 1 + len(CPUS[:2])))
    assert len(target.connections) == 1 + len(used)


def test_a_write_through_disk_asks_for_durable_writes(rig, target):
    rig.export("vm0", attach(rig, target)[0], write_through=True)
    rig.connect().write(0, A)
    assert [each.d12 & FUA for each in target.commands if each.opcode != READ] == [FUA]


def test_errors_are_retried_unless_they_are_final(rig, target):
    disk = serve(rig, target)
    once(target, "on_command", lambda connection, command, _: connection.respond(command, 6))
    disk.verify()
    # Without its data, which the host must not wait to send.
    once(target, "on_capsule", lambda connection, command: connection.respond(command, FINAL | 6))
    assert disk.run(Op.WRITE, 0, A * 4).status == IOERR
    target.commands.clear()
    target.on_command = lambda connection, command, _: connection.respond(command, 6) or True
    assert disk.run(Op.READ, 0, read=512).status == IOERR
    assert (len(target.commands), drive(rig)["resets"]) == (4, 0)


def test_an_idle_association_is_kept_alive(rig, target):
    attach(rig, target)
    wait_until(lambda: target.keep_alives >= 3, "three keep-alives")
    assert drive(rig)["resets"] == 0


def test_a_store_on_a_namespace_is_found_again(rig, start_target):
    target = start_target()
    target.namespaces[1].data += bytes(60 * MIB)
    attach(rig, target)
    rig.rpc("bdev_lvol_create_lvstore", bdev_name="farn1", lvs_name="pool")
    rig.rpc("bdev_lvol_create", lvs_name="pool", lvol_name="a", size_in_mib=4, thin_provision=True)
    rig.export("vm0", "pool/a")
    rig.connect().write(8, A)
    rig.disconnect()
    rig.wait_sessions(0)
    rig.rpc("vhost_delete_controller", ctrlr="vm0")
    rig.rpc("bdev_nvme_detach_controller", name="far")
    attach(rig, target)
    rig.export("vm0", "pool/a")
    assert rig.connect().read(0, 8192) == bytes(4096) + A


@pytest.mark.parametrize("op", [Op.READ, Op.WRITE])
def test_memory_that_a_front_end_takes_away_costs_no_connection(rig, target, op):
    disk, held = serve(rig, target), []
    size = 1 << 17
    hook = "on_command" if op == Op.READ else "on_capsule"
    once(target, hook, lambda *args: held.append(args))
    request = disk.submit(op, 0, read=size) if op == Op.READ else disk.submit(op, 0, bytes(size))
    wait_until(lambda: held, "the command to arrive")
    region = disk.memory.regions[-1]
    os.ftruncate(region.fd, region.offset + request.chain[1].address - region.start + size // 2)
    connection, command, *_ = held[0]
    if op == Op.READ:
        connection.execute(command, b"")
    else:
        connection.ask(command, bytearray())
    count = f"num_{op.name.lower()}_ops"
    wait_until(lambda: rig.rpc("bdev_get_iostat", name="farn1")["bdevs"][0][count], "its end")
    assert drive(rig)["resets"] == 0
