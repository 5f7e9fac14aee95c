"""What the tests on a cluster have in common."""

import os
import signal
import subprocess
from contextlib import contextmanager

from support.waiting import wait_until

# A cluster on a busy machine can take this long to come back.
RECOVERY = 90


def serve(rig, image, ctrlr="vm0", **params):
    """Serve an image as the bdev CTRLR-disk."""
    rig.export(ctrlr, rig.rpc("bdev_rbd_create", name=f"{ctrlr}-disk", **image, **params))


def state_of(rig, bdev="vm0-disk"):
    return rig.describe(bdev)["driver_specific"]["rbd"]["state"]


def wait_restored(rig):
    wait_until(lambda: not rig.rpc("state_get_missing"), "the saved disks", RECOVERY)


@contextmanager
def stopped(process):
    """To others, a stopped process is as good as dead. But it can come back."""
    process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        yield
    finally:
        process.send_signal(signal.SIGCONT)


HOLDER = """
import rados, rbd, sys
cluster = rados.Rados(conffile=sys.argv[1])
cluster.connect()
with rbd.Image(cluster.open_ioctx(sys.argv[2]), sys.argv[3]) as image:
    image.write(b"h", 1 << 20)
    image.flush()
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def writes_held(cluster, image):
    """While another client sits on librbd's lock, the image's writes hang and its reads do not."""
    names = cluster.config_file, image["pool_name"], image["rbd_name"]
    command = ["/usr/bin/python3", "-c", HOLDER, *names]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        with stopped(holder):
            yield


def reset(disk):
    """What QEMU and a driver do when the guest reboots."""
    for index in range(disk.queues):
        disk.stop_queue(index)
    disk.forget_inflight()
    for index in range(disk.queues):
        disk.new_ring(index)
    disk.start()
