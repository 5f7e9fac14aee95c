"""NVMe/TCP across the daemon's restarts."""

import os
import time

import pytest

from nvme.tcp.steps import (
    KEEP_ALIVE_MS,
    SETTLE_S,
    A,
    attach,
    drive,
    health,
    keep_write,
    note_writes,
    serve,
)
from remote.ceph.steps import reset, wait_restored
from support.nvme_tcp import Namespace
from support.rig import ONE_CORE
from support.waiting import wait_until

NOBODY = 65534


@pytest.fixture
def start(start_target, start_rig):
    def start(*flags, **options):
        rig = start_rig(*ONE_CORE, *flags, **options)
        rig.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=KEEP_ALIVE_MS)
        return rig

    return start


@pytest.mark.parametrize("saved", [True, False])
def test_a_dead_daemon_s_write_cannot_land_after_its_retry(start, target, saved):
    rig = start(*["--state-dir", "state"] * saved)
    disk = serve(rig, target)
    request, land = keep_write(target, disk)
    writes, death = note_writes(target), time.monotonic()
    rig.daemon.kill()
    # One that is stopped before the time is over must pass the rest on.
    rig.daemon.start()
    rig.daemon.restart()
    if not saved:
        rig.export("vm0", attach(rig, target)[0])
    wait_restored(rig)
    land()
    disk.reconnect()
    disk.finish([request])
    assert len(writes) == 1
    assert writes[0] >= death + SETTLE_S


def test_a_vm_does_not_stop_while_a_dead_daemon_s_write_can_land(start, start_target):
    target = start_target(quiesce_ms=2000)
    rig = start("--state-dir", "state")
    disk = serve(rig, target)
    keep_write(target, disk)
    death = time.monotonic()
    rig.daemon.kill()
    rig.daemon.start()
    wait_restored(rig)
    disk.reconnect()
    rig.settle()
    reset(disk)
    assert time.monotonic() >= death + SETTLE_S + 2


def test_only_a_crash_makes_the_next_daemon_wait(start, start_target):
    rig = start("--state-dir", "state")
    # A daemon also waits for as long after the host's boot.
    rig.export("vm0", attach(rig, start_target(quiesce_ms=10000))[0])
    rig.daemon.restart()
    wait_restored(rig)
    assert drive(rig)["state"] == "enabled"
    for restart in rig.crash, rig.daemon.restart:
        restart()
        wait_until(lambda: rig.rpc("bdev_nvme_get_controllers"), "the controller")
        assert (drive(rig)["state"], health(rig)) == ("fenced", ("slow", "target_settling"))


def test_all_is_restored_by_any_path_and_with_no_privilege(start, target, start_target):
    second = start_target(target.namespaces)
    rig = start("--state-dir", "state", user=(NOBODY, NOBODY) if os.getuid() == 0 else None)
    options = {"hdgst": True, "hostnqn": "nqn.2026-01.test:me", "ctrlr_loss_timeout_sec": 600}
    serve(rig, target, **options).write(0, A)
    attach(rig, second)
    saved = rig.rpc("framework_get_config", name="bdev")
    rig.disconnect()
    rig.daemon.stop()
    target.down()
    rig.daemon.start()
    wait_restored(rig)
    assert rig.connect().read(0, 4096) == A
    assert rig.rpc("framework_get_config", name="bdev") == saved
    assert (second.hosts, drive(rig)["settle_ms"]) == ({options["hostnqn"]}, 801)


def test_a_target_that_is_away_or_is_another_costs_only_its_disks(start, target):
    rig = start("--state-dir", "state")
    serve(rig, target).write(0, A)
    rig.disconnect()
    rig.daemon.stop()
    own, target.namespaces = target.namespaces, {1: Namespace()}
    target.awake.clear()
    rig.daemon.start()
    rig.settle()
    target.awake.set()
    wait_until(lambda: "none of the namespaces" in repr(rig.rpc("state_get_missing")), "a refusal")
    assert not rig.daemon.socket("vm0").exists()
    # As with Linux's target, which makes one up each time.
    target.namespaces, target.serial = own, "NEW"
    wait_restored(rig)
    assert rig.connect().read(0, 4096) == A
