"""`ringway store import-spdk`, on stores that SPDK wrote."""

import errno
import json
import os
import signal
import subprocess
import sys

import pytest

from from_spdk.host import Host
from from_spdk.recorded import facts, image
from support.memory import KIB, MIB
from support.rig import INVALID_PARAMS, refused
from support.waiting import DEADLINE, wait_until

CUT_BYTES = 2 * MIB
# The source is checked once at the start, and then between each volume's data and its commit.
KILLS_AT_THE_SIXTH = """
import itertools, os
from ringway.cli import main
from ringway.spdk import sources
calls = itertools.count()
sources._File.check_still = lambda self: next(calls) == 6 and os.kill({pid}, 9)
main()
"""


def expected(name="tree"):
    """`small` is a snapshot of a clone that was shrunk, so it stands alone."""
    return facts(name) | {"small": facts(name)["small"] | {"parent": None}}


@pytest.mark.parametrize(
    ("name", "cluster", "block_size"),
    [("tree", 16 * KIB, 512), ("killed", 4 * KIB, 512), ("tree", MIB, 4096)],
)
def test_every_kind_of_volume(rig, name, cluster, block_size):
    host = Host(rig, cluster_sz=cluster, block_size=block_size)
    host.put(name)
    before = host.source.stat().st_mtime_ns
    output = host.bring()
    assert host.found() == expected(name)
    assert ("did not close this store cleanly" in output) == (name == "killed")
    assert "'small' is smaller than its snapshot 'golden'" in output
    assert (host.source.stat().st_mtime_ns, host.source.read_bytes()) == (before, image(name))


def test_clones_share_what_they_shared_and_last(own_host):
    own_host.put("tree")
    own_host.bring()
    own_host.rig.crash()
    assert own_host.found() == expected()
    written = {name: each["num_written_clusters"] for name, each in own_host.volumes().items()}
    # Golden has five writes of four clusters, and one that straddles five.
    shared = {"golden": 25, "monday": 2, "wednesday": 3, "vm": 1, "was-thick": 0, "empty": 0}
    assert {name: written[name] for name in shared} == shared
    assert own_host.volumes()["thick"]["num_allocated_clusters"] == 2 * MIB // (16 * KIB)
    own_host.volume("rollback", "pool/vm", "monday", "--destroy-data")
    assert own_host.found()["vm"]["digest"] == expected()["monday"]["digest"]
    own_host.run("store", "check", "pool")


def test_a_map_of_many_pages_with_large_blocks(host):
    host.put("wide")
    host.bring()
    assert host.found() == facts("wide")


def test_a_kill_at_each_step_of_a_change(host):
    """SPDK took a snapshot, deleted two and grew the volume. Null is a store that it dies of."""
    states = facts("cut")
    assert {frozenset(each) for each in states if each} == {
        frozenset(names.split()) for names in ("vm old", "vm old new", "vm new", "vm")
    }
    known = None
    for index, state in enumerate(states):
        host.put(image("cut")[index * CUT_BYTES :][:CUT_BYTES])
        host.bring()
        known = state or known
        assert host.found() == known, index
        for name in known:
            host.client.bdev_lvol_delete(f"pool/{name}")


def test_what_cannot_be_carried_is_named_and_can_be_skipped(host):
    host.put("external")
    for flags in (["--dry-run"], []):
        message = host.refusal(*flags)
        assert "'lazy-base' is a clone of the external snapshot" in message
        assert "'a/b' has a name that Ringway cannot have" in message
    assert "no volume 'lasy'" in host.refusal("--skip", "lasy")
    assert "'lazy' is left out" in host.bring("--skip", "lazy-base", "--skip", "a/b")
    assert host.found() == {"plain": facts("external")["plain"]}


def test_a_dry_run_needs_no_daemon(host):
    host.put("tree")
    command = [*host.command[:3], "-s", host.folder / "absent", "store", "import-spdk", host.source]
    rows = json.loads(subprocess.check_output([*command, "--dry-run", "--json"], timeout=DEADLINE))
    assert {row["name"]: (row["uuid"], row["clone_of"], row["size"]) for row in rows} == {
        name: (each["uuid"], each["parent"], 512 * each["num_blocks"])
        for name, each in expected().items()
    }
    assert next(row["allocated"] for row in rows if row["name"] == "golden") == 25 * 16 * KIB


@pytest.mark.parametrize("victim", ["command", "daemon"])
def test_an_interrupted_import_is_finished_by_another(own_host, victim):
    host = own_host
    host.put("tree")
    pid = host.daemon.pid if victim == "daemon" else "os.getpid()"
    words = *host.command[3:], "store", "import-spdk", host.source, "pool"
    script = KILLS_AT_THE_SIXTH.format(pid=pid)
    run = subprocess.run([sys.executable, "-c", script, *words], timeout=DEADLINE, check=False)
    assert run.returncode == (1 if victim == "daemon" else -signal.SIGKILL)
    if victim == "daemon":
        host.daemon.wait()
        host.daemon.start()
    wait_until(lambda: len(host.volumes()) == 5, "the unfinished volume to go")
    done = host.found()
    assert done.items() <= expected().items()

    output = host.bring()
    assert output.count("was here already") == len(done)
    assert host.found() == expected()


@pytest.mark.parametrize("name", ["vm", "empty"])
def test_a_copy_that_has_been_written_is_not_taken_for_done(host, name):
    host.put("tree")
    host.bring()
    host.rig.export("vm0", f"pool/{name}")
    host.rig.connect().write(9 * MIB // 512 - 1, b"x" * 512)
    assert "is in use" in host.refusal()
    host.bring("--skip", name)
    host.rig.disconnect()
    host.rig.wait_sessions(0)
    host.client.vhost_delete_controller("vm0")
    assert f"pool/{name} was imported before, and it or its source" in host.refusal()
    host.client.bdev_lvol_delete(f"pool/{name}")
    host.bring()
    assert host.found() == expected()


def test_a_source_that_has_been_written_since_a_trial(host):
    host.put("tree")
    host.bring()
    host.put(image("tree").replace(b"vm:3146240:512;", b"written later. ", 1))
    assert "pool/vm was imported before" in host.refusal()


def test_names_and_uuids_that_are_taken(host):
    host.put("tree")
    host.client.bdev_lvol_create("pool", "vm", 1)
    host.client.bdev_lvol_create("pool", "other", 1, lvol_uuid=expected()["thick"]["uuid"])
    message = host.refusal()
    assert "'vm' is the name of another volume" in message
    assert "'thick' is here as pool/other" in message


def test_a_store_that_is_too_small(host):
    host.put("tree")
    (store,) = host.client.bdev_lvol_get_lvstores()
    free_mib = store["free_clusters"] * store["cluster_size"] // MIB
    host.client.bdev_lvol_create("pool", "filler", free_mib - 2)
    assert "the thick volumes alone need 4 MiB" in host.refusal()

    host.client.bdev_lvol_delete("pool/filler")
    host.client.bdev_lvol_create("pool", "filler", free_mib - 1)
    host.put("wide")
    assert "No space" in host.refusal()


def test_a_source_that_spdk_has_open(host):
    host.put("killed")
    with host.source.open("r+b"):
        assert f"(pid {os.getpid()}) has {host.source} open for writing" in host.refusal()


def test_a_source_that_is_written_meanwhile(host):
    host.put("wide")
    words = "store", "import-spdk", host.source, "pool", "--rate", "1M"
    with host.spawn(*words, stderr=subprocess.PIPE, text=True) as process:
        wait_until(host.volumes, "the import to begin")
        os.utime(host.source)
        assert "was written to during the import" in process.communicate(timeout=DEADLINE)[1]
    assert host.volumes() == {}


def test_a_store_on_a_part_of_a_split(host):
    host.put(b"\xff" * len(image("tree")) + image("tree"))
    assert "--bdev" in host.refusal()
    host.run("bdev", "create", "uring", "drive", "--path", host.source, "--block-size", "4096")
    host.client.bdev_split_create("drive", 2)
    assert "in use by the daemon" in host.refusal()
    assert "being written" in host.run("store", "import-spdk", "--bdev", "drive", status=1)
    assert "lvs" in host.run("store", "import-spdk", "--bdev", "drivep1", status=1)
    host.run("store", "import-spdk", "--bdev", "drivep1", "pool")
    assert host.found() == expected()
    (counters,) = host.client.bdev_get_iostat("drive")["bdevs"]
    assert counters["num_write_ops"] == counters["num_unmap_ops"] == 0
    host.client.bdev_split_delete("drive")
    host.run("bdev", "delete", "drive")


def test_the_daemon_checks_what_it_is_asked_to_import(host):
    host.put("tree")
    host.bring()
    new = {"lvs_name": "pool", "lvol_name": "new", "size": 12 * MIB, "block_size": 512}
    new["lvol_uuid"] = "11111111-2222-4333-8444-555555555555"
    before = host.volumes()
    for code, change in [
        (INVALID_PARAMS, {"snapshot_name": "pool/vm"}),
        (INVALID_PARAMS, {"snapshot_name": "pool/golden", "size": MIB}),
        (INVALID_PARAMS, {"snapshot_name": "pool/golden", "block_size": 4096}),
        (-errno.EEXIST, {"lvol_uuid": expected()["vm"]["uuid"]}),
        (-errno.EEXIST, {"lvol_name": "vm"}),
    ]:
        with refused(code):
            host.rig.rpc("bdev_lvol_import_spdk", **new | change)
    assert host.volumes() == before
