"""`ringway bdev`, `store`, `volume`, `disk` and `limit`."""

import os
import pty
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from ringway.cli import main
from support.blk import IOERR, Op
from support.daemon import ROOT
from support.memory import MIB
from support.scsi import Initiator
from support.waiting import DEADLINE

DATA = b"precious" * 512
LISTS = ("bdev", "store", "volume", "disk", "limit")


def rows(op, verb):
    return {row["name"]: row for row in op.json(f"{verb} list")}


def test_one_command_makes_limits_and_serves_a_volume(pool):
    made = pool.json("volume create pool/vm1 '20 GiB' --iops 25k --bandwidth 200M --disk vm0")
    assert (made["size"], made["socket"]) == (20 << 30, str(pool.daemon.socket("vm0")))
    limits = pool.rig.describe("pool/vm1")["assigned_rate_limits"]
    assert (limits["rw_ios_per_sec"], limits["rw_mbytes_per_sec"]) == (25_000, 200)
    pool.rig.connect().verify()
    assert pool.ok("disk list").splitlines()[1].split()[:6] == shlex.split(
        "vm0 blk connected pool/vm1 20 GiB"
    )


def test_its_steps_are_undone_if_one_fails(pool):
    pool.ok("limit set-group g --iops 1k")
    pool.daemon.socket("vm0").write_text("in the way")
    pool.refused("volume create pool/a 8M --thick --group g --disk vm0", "were undone")
    pool.ok("bdev create null n --size 1M")
    pool.refused("disk create vm0 n --scsi", "were undone")
    assert pool.daemon.socket("vm0").read_text() == "in the way"


def test_snapshots_and_clones(pool):
    pool.ok("volume create pool/a 8M --disk vm0")
    guest = pool.rig.connect()
    guest.write(0, DATA)
    pool.ok("volume snapshot pool/a monday")
    guest.write(0, bytes(len(DATA)))
    pool.ok("volume create pool/b 12M --clone-of pool/monday --disk vm1")
    assert pool.rig.connect("vm1").read(0, len(DATA)) == DATA
    pool.ok("volume rename pool/b pool/c")
    pool.ok("volume grow pool/c 16M")
    clone = rows(pool, "volume")["pool/c"]
    assert (clone["clone_of"], clone["size"], clone["disks"]) == ("pool/monday", 16 * MIB, ["vm1"])
    pool.ok("volume create pool/golden 1M")
    pool.refused("volume create pool/d --clone-of pool/golden", "ringway volume freeze")
    pool.ok("volume freeze pool/golden")
    assert pool.json("volume create pool/d --clone-of pool/golden")["size"] == MIB


def test_nothing_in_use_is_deleted(pool):
    pool.ok("volume create pool/a 8M --disk vm0")
    guest = pool.rig.connect()
    pool.refused("disk delete vm0", "a VM is connected")
    pool.refused("volume delete pool/a --destroy-data", "in use by controller 'vm0'")
    pool.refused("store delete pool --destroy-data", "a VM is connected")
    pool.refused("store close pool", "a VM is connected")
    pool.refused("bdev delete drive", "in use")
    guest.verify()
    pool.rig.disconnect()
    pool.rig.wait_sessions(0)
    pool.ok("disk delete vm0")
    for line in ("volume delete pool/a", "store delete pool"):
        pool.refused(line, "--destroy-data")
        pool.ok(f"{line} --destroy-data")
    pool.ok("bdev delete drive")
    assert [pool.json(f"{verb} list") for verb in LISTS] == [[]] * len(LISTS)
    assert (pool.folder / "drive.img").exists()


def test_force_takes_a_volume_from_its_vm_but_not_from_a_store(pool):
    pool.ok("volume create pool/a 8M --disk vm0")
    guest = pool.rig.connect()
    pool.refused("volume delete pool/a --force", "--destroy-data")
    pool.ok("volume delete pool/a --force --destroy-data")
    assert guest.run(Op.WRITE, 0, DATA).status == IOERR
    assert rows(pool, "disk")["vm0"]["state"] == "broken"
    pool.ok("volume create pool/b 32M")
    pool.ok("store create inner pool/b")
    pool.refused("volume delete pool/b --force --destroy-data", "in use by store 'inner'")


@pytest.mark.parametrize(("answer", "left"), [(b"\n", ["ram"]), (b"y\n", [])])
def test_a_terminal_is_asked_before_data_goes(op, answer, left):
    op.ok("bdev create malloc ram --size 1M")
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as keyboard, open(theirs) as terminal:
        keyboard.write(answer)
        op.spawn("bdev", "delete", "ram", stdin=terminal).wait(DEADLINE)
    assert op.rig.bdev_names() == left


def test_bdevs_grow_and_split(pool, monkeypatch):
    pool.ok("bdev grow drive 128M")
    assert rows(pool, "store")["pool"]["size"] > 64 * MIB
    monkeypatch.chdir(pool.folder)
    image = pool.rig.file("raw", 4 * MIB)
    pool.ok("bdev create aio raw --path raw.img --block-size 4K")
    os.truncate(image, 8 * MIB)
    assert pool.json("bdev grow raw")["size"] == 8 * MIB
    assert [part["size"] for part in pool.json("bdev split raw 2 --size 3M")] == [3 * MIB] * 2
    pool.ok("disk create vm0 rawp1")
    listed = rows(pool, "bdev")
    assert (listed["raw"]["source"], listed["rawp1"]["used_by"]) == (str(image), ["disk vm0"])
    pool.refused("bdev delete rawp0", "unsplit")
    pool.refused("bdev unsplit raw", "in use by controller 'vm0'")
    pool.ok("disk delete vm0")
    pool.ok("bdev unsplit raw")
    assert list(rows(pool, "bdev")) == ["drive", "raw"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a daemon as another user")
def test_a_new_file_belongs_to_the_daemons_user(start_daemon):
    daemon = start_daemon(user=(54321, 54321))

    def create(name, *more):
        words = ["bdev", "create", "aio", name, "--path", str(daemon.dir / name), *more]
        return CliRunner().invoke(main, ["-s", str(daemon.rpc_socket), *words])

    assert create("new", "--size", "1M").exit_code == 0
    assert (daemon.dir / "new").stat().st_uid == 54321
    (daemon.dir / "roots").touch(0o600)
    assert "give it to that user" in create("roots").stderr
    assert create(
        "twin", "--size", "1M", "--uuid", daemon.rpc("bdev_get_bdevs")[0]["uuid"]
    ).exit_code
    assert not (daemon.dir / "twin").exists()


def test_scsi_luns(pool):
    for name in "abc":
        pool.ok(f"volume create pool/{name} 1M")
    pool.ok("disk create vm0 --scsi pool/a pool/b --write-through")
    pool.rig.adopt(Initiator(pool.daemon.socket("vm0"))).open()
    pool.refused("disk add-lun vm0 pool/c --target 1", "already a LUN 'vm0/1:0'")
    pool.ok("disk add-lun vm0 pool/c --target 1 --lun 5 --readonly")
    pool.refused("disk remove-lun vm0 pool/a", "--unplug")
    pool.ok("disk remove-lun vm0 pool/a --unplug")
    pool.ok("volume create pool/d 1M --disk vm0")
    keys = ("target", "lun", "bdev", "readonly", "write_through")
    assert [tuple(map(lun.get, keys)) for lun in rows(pool, "disk")["vm0"]["luns"]] == [
        (0, 0, "pool/d", False, False),
        (1, 0, "pool/b", False, True),
        (1, 5, "pool/c", True, False),
    ]
    assert "vm0/1:5" in pool.ok("disk list")


def test_limits_and_groups(pool):
    pool.ok("volume create pool/a 1M")
    pool.ok("limit set-group g --bandwidth 1G --burst-bytes 10G")
    pool.ok("limit set pool/a --read-iops 1.5k --write-iops 100 --group g")
    changed = pool.json("limit set pool/a --write-iops 0")
    assert (changed["read_iops"], changed["write_iops"], changed["group"]) == (1500, None, "g")
    assert rows(pool, "limit")["g"]["members"] == ["pool/a"]
    assert "1 GiB/s" in pool.ok("limit list")
    assert pool.json("limit set pool/a --weight 300")["weight"] == 300
    assert "WEIGHT" in pool.ok("limit list")
    pool.daemon.restart()
    assert rows(pool, "limit")["pool/a"]["weight"] == 300
    pool.refused("limit delete-group g", "has members: pool/a")
    pool.ok("limit clear pool/a")
    pool.ok("limit delete-group g")
    assert pool.json("limit list") == []
    assert "put the volumes in a group" in pool.run("limit set drive --iops 1k").stderr


def test_what_is_missing_is_listed_and_can_be_given_up(pool):
    pool.ok("volume create pool/a 1M --disk vm0")
    pool.ok("disk create vm1 --scsi")
    pool.ok("volume create pool/b 1M --disk vm1")
    pool.daemon.stop()
    (pool.folder / "drive.img").unlink()
    pool.daemon.start()
    assert "drive is missing: No such file" in pool.run("bdev list").stderr
    disks = rows(pool, "disk")
    assert disks["vm0"]["state"] == "missing"
    pool.refused("bdev create null drive --size 1M", "waits for a missing device")
    pool.ok(f"disk remove-lun vm1 {disks['vm1']['luns'][0]['bdev']}")
    pool.ok("disk delete vm0")
    pool.ok("bdev delete drive")
    assert pool.rpc("state_get_missing") == []


def test_errors_say_what_to_do(pool):
    pool.ok("volume create pool/vm1 8M --disk vm0")
    for line, advice in [
        ("volume create pool/a 20", "give a unit"),
        ("volume create pool/a", "give a SIZE"),
        ("volume create a 1G", "STORE/VOLUME"),
        ("volume create pol/a 1G", "did you mean 'pool'?"),
        ("volume create pool/vm1 1G", "choose another name"),
        ("volume create pool/a 1G --disk vm0", "already a disk 'vm0'"),
        ("volume create pool/a 1G --group g", "`ringway limit list`"),
        ("volume grow pool/vm1 4M", "never shrunk"),
        ("volume snapshot pool/vm1 other/s", "it stays in pool"),
        ("volume export pool/vm2 {dir}/out", "no volume 'pool/vm2'; did you mean 'pool/vm1'?"),
        ("volume import {dir}/drive.img pol/a", "did you mean 'pool'?"),
        ("bdev grow drive 1M", "never shrunk"),
        ("bdev delete pool/vm1", "`ringway volume delete`"),
        ("bdev create uring x --path {dir}/absent", "No such file"),
        ("bdev create nvme x --address nvme0", "`ringway nvme list`"),
        ("store create two drive --overwrite", "in use by"),
        ("disk create vm1 pool/vm1", "pool/vm1 is in use by controller 'vm0'"),
        ("disk create vm1 drive", "only one writer"),
        ("disk create vm1 /srv/a.img", "ringway bdev create uring NAME --path /srv/a.img"),
        ("disk add-lun vm0 pool/vm1", "--scsi"),
        ("limit set pool/vm1", "--iops 25k"),
        ("limit set pool/vm1 --bandwidth 200", "as in 200M"),
    ]:
        pool.refused(line, advice)


def test_names_are_shown_whole_and_as_text(op):
    names = ["[bold]x[/bold", ":smile:", "y" * 127, "csi\x9b2J"]
    for name in names:
        op.rig.bdev(name.replace("/", ""), "null")
    shown = [line.split()[0] for line in op.ok("bdev list").splitlines()[1:]]
    assert shown == ["[bold]x[bold", *names[1:3], "csi\\x9b2J"]


def test_bash_completes_verbs_options_and_names(pool):
    pool.ok("volume create pool/vm1 1M --disk vm1")
    pool.ok("volume create 'pool/v$(x)' 1M")
    script = pool.folder / "ringway"
    script.write_text(f'#!/bin/sh\nexec {sys.executable} -m ringway "$@"\n')
    script.chmod(0o755)
    lines = {
        "vol": "volume",
        "volume create --io": "--iops",
        "volume grow pool/v": "pool/vm1",
        "disk delete v": "vm1",
        "qemu-args v": "vm1",
        "attach web v": "vm1",
        f"-s {pool.folder}/absent disk delete v": "",
    }
    program = 'eval "$(ringway completion bash)"\n' + "".join(
        f"COMPREPLY=(); COMP_WORDS=(ringway {line}); COMP_CWORD={len(line.split())}\n"
        '_ringway_completion ringway; echo "${COMPREPLY[*]}"\n'
        for line in lines
    )
    env = {
        "PATH": f"{pool.folder}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT / "python"),
        "RINGWAY_SOCKET": str(pool.daemon.rpc_socket),
    }
    done = subprocess.run(
        ["bash", "-c", program], env=env, capture_output=True, text=True, check=True
    )
    assert (done.stdout.splitlines(), done.stderr) == (list(lines.values()), "")
