"""What the tests of NVMe/TCP have in common."""

import json
import os
import subprocess
import time

from support.blk import UNMAP, Op, extent
from support.daemon import BUILD, built
from support.memory import MIB
from support.nvme_tcp import WRITE
from support.waiting import wait_until

KEEP_ALIVE_MS = 400
# Two time-outs, and the mock's millisecond.
SETTLE_S = 0.8
A, B = b"a" * 4096, b"b" * 4096
SIZES = [4096 << shift for shift in range(9)]


def attach(rig, target, name="far", **params):
    return rig.rpc("bdev_nvme_attach_controller", name=name, **target.params | params)


def serve(rig, target, **params):
    rig.export("vm0", attach(rig, target, **params)[0])
    target.commands.clear()  # the daemon has looked for a volume store
    return rig.connect()


def drive(rig, name="far"):
    (found,) = rig.rpc("bdev_nvme_get_controllers", name=name)
    return found | found["ctrlrs"][0]


def wait_state(rig, state):
    wait_until(lambda: drive(rig)["state"] == state, f"the state {state}")


def wait_failure(rig, words):
    wait_until(lambda: words in (drive(rig)["failure"] or ""), f"the failure '{words}'")


def health(rig):
    (found,) = rig.rpc("bdev_get_health", name="farn1")
    return found["status"], found["reason"]


def once(target, hook, action):
    """The next I/O command goes to `action`, and is not carried out."""

    def intercept(*args):
        target.behave()
        action(*args)
        return True

    setattr(target, hook, intercept)


def keep_write(target, disk):
    """Have the target sit on a write of A. Returns the request, and a function that lands it."""
    kept = []
    once(target, "on_command", lambda _, *command: kept.append(command))
    request = disk.submit(Op.WRITE, 0, A)
    wait_until(lambda: kept, "the write to arrive")
    return request, lambda: target.apply(*kept[0])


def note_writes(target):
    """Returns a list that gets the time of each write."""
    times = []

    def note(_, command, data):
        if command.opcode == WRITE:
            times.append(time.monotonic())

    target.on_command = note
    return times


def exercise(disk, size=MIB):
    """Use every operation. Returns what the disk then has from sector 3 on."""
    data = bytearray(os.urandom(size))
    disk.write(3, bytes(data))
    disk.finish([disk.submit(Op.WRITE_ZEROES, payload=extent(11, 40))])
    disk.finish([disk.submit(Op.WRITE_ZEROES, payload=extent(103, 16, UNMAP))])
    disk.finish([disk.submit(Op.DISCARD, payload=extent(4096, 1024))])
    disk.flush()
    data[8 * 512 : 48 * 512] = bytes(40 * 512)
    data[100 * 512 : 116 * 512] = bytes(16 * 512)
    assert disk.read(3, size) == data
    return data


def start_load(rig, flags):
    """ringway-perf takes the place of the rig's VM."""
    rig.disconnect()
    rig.wait_sessions(0)
    flags += " --verify -r 50 --flush-percent 2 --interrupts --timeout 100 --json"
    command = [built(BUILD / "ringway-perf"), "vhost", rig.daemon.socket("vm0"), *flags.split()]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def finish_load(load):
    assert json.loads(load.communicate()[0])["total"]["blocks_read_back"]
    assert load.returncode == 0


def verify_all_sizes(rig, count):
    for size in SIZES:
        finish_load(start_load(rig, f"-b {size} -q 4 -n {count} --size {8 * size}"))
