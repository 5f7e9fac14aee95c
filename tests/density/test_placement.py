"""Queues on several reactors."""

import itertools
import json
import signal
import subprocess
from contextlib import contextmanager

import pytest

from support.blk import Op
from support.daemon import BUILD, SANITIZER, THREAD_SANITIZED, built
from support.memory import MIB
from support.rig import CPUS, INVALID_PARAMS, refused
from support.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
FIRST, LAST = CPUS[0], CPUS[-1]
TWO_CORES = ("-m", f"[{FIRST},{LAST}]")


def places(rig, ctrlr=None):
    return [queue["lcore"] for queue in rig.daemon.client.vhost_get_queues(ctrlr)]


def requests(rig):
    return [queue["requests"] for queue in rig.rpc("vhost_get_queues")]


@contextmanager
def load(rig, queues, *flags):
    """ringway-perf prints no result after wrong data, or a lost or doubled completion."""
    command = [built(BUILD / "ringway-perf"), "vhost", "--read-percent=50", "--json"]
    command += ["--time=200", f"--queues={queues}", *flags, rig.daemon.socket("vm0")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as perf:
        try:
            wait_until(lambda: sum(count > 0 for count in requests(rig)) == queues, "the load")
            yield
            perf.send_signal(signal.SIGINT)
            assert json.loads(perf.communicate(timeout=2 * DEADLINE)[0])["total"]["writes"] > 0
        finally:
            perf.kill()


def test_one_disk_uses_the_cores_that_its_cpumask_allows(start_rig):
    rig = start_rig(*TWO_CORES)
    rig.serve("wide")
    rig.serve("narrow", cpumask=f"[{LAST}]")
    wide = rig.connect("wide", queues=4)
    rig.connect("narrow", queues=2)
    assert places(rig, "wide") == [FIRST, LAST] * 2
    assert places(rig, "narrow") == [LAST] * 2
    for queue in range(4):
        wide.verify(queue=queue)
    wait_until(lambda: requests(rig) == [2, 2, 2, 2, 0, 0], "the requests to be counted")
    reactors = rig.rpc("framework_get_reactors")["reactors"]
    assert [reactor["queues"] for reactor in reactors] == [2, 4]

    def mostly_idle():
        reactors = rig.rpc("framework_get_reactors")["reactors"]
        return all(0 < reactor["busy"] < reactor["idle"] for reactor in reactors)

    wait_until(mostly_idle, "the reactors to count their idle time")

    before = rig.rpc("vhost_get_queues")
    with refused(INVALID_PARAMS, "cpumask"):
        rig.rpc("vhost_move_queue", ctrlr="narrow", queue=0, lcore=FIRST)
    with refused(INVALID_PARAMS, "lcore"):
        rig.rpc("vhost_move_queue", ctrlr="wide", queue=0, lcore=LAST + 1)
    for missing in (4, 128, 2**32 - 1):
        with refused(-19, f"queue {missing}"):
            rig.rpc("vhost_move_queue", ctrlr="wide", queue=missing, lcore=LAST)
    with refused(INVALID_PARAMS, "period_ms"):
        rig.rpc("vhost_set_balancer", period_ms=1)
    assert rig.rpc("vhost_get_queues") == before


def test_a_queue_whose_storage_hangs_stays_and_goes_on(start_rig):
    rig = start_rig(*TWO_CORES)
    fault = rig.serve_faulty()
    disk = rig.connect()
    fault.set(hold=["flush"])
    held = disk.submit(Op.FLUSH)
    fault.wait_held(1)
    with refused(-16, "stays"):
        rig.daemon.client.vhost_move_queue("vm0", 0, LAST)
    disk.verify()
    fault.release()
    disk.finish([held])
    assert places(rig) == [FIRST]


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("malloc", ["--interrupts"]), ("uring", ["--packed", "--misalign=1", "--interrupts"])],
    ids=["split", "packed"],
)
def test_moves_under_load_lose_nothing_and_have_no_data_race(start_rig, kind, flags):
    rig = start_rig(*TWO_CORES, program=THREAD_SANITIZED)
    rig.serve("vm0", kind, 8 * MIB, block_size=4096)
    rig.rpc("vhost_set_balancer", period_ms=10)
    rig.rpc("bdev_set_qos_group", name="vm", rw_mbytes_per_sec=300)
    with load(rig, 2, "--verify", "--depth=16", *flags):
        for turn, (cpu, queue) in enumerate(list(itertools.product((LAST, FIRST), (0, 1))) * 25):
            rig.rpc(
                "bdev_set_qos_limit", name="vm0-disk", rw_ios_per_sec=turn % 3 * 9000, group="vm"
            )
            rig.rpc("vhost_move_queue", ctrlr="vm0", queue=queue, lcore=cpu)
            assert places(rig)[queue] == cpu
            count = requests(rig)[queue]
            wait_until(lambda q=queue, old=count: requests(rig)[q] > old, "the queue to go on")
            rig.rpc("bdev_get_iostat", reset_mode="all" if turn % 2 else "none")


def test_the_balancer_relieves_a_busy_reactor_but_respects_a_pin(start_rig):
    rig = start_rig(*TWO_CORES)
    rig.serve("vm0", "malloc", 64 * MIB)
    rig.rpc("vhost_set_balancer", period_ms=20)
    # Copies keep a reactor busy, and cost the front end nothing. ThreadSanitizer's are slow.
    size = "128K" if SANITIZER == "tsan" else "4M"
    with load(rig, 2, "--depth=32", f"--block-size={size}", "--interrupts"):
        for queue in (0, 1):
            rig.rpc("vhost_move_queue", ctrlr="vm0", queue=queue, lcore=FIRST)
        rig.rpc("vhost_move_queue", ctrlr="vm0", queue=1)
        wait_until(lambda: places(rig) == [FIRST, LAST], "the free queue to move")
        assert [queue["pinned"] for queue in rig.rpc("vhost_get_queues")] == [True, False]
