"""The manual's examples, run as they stand against a daemon.

Every absolute path in them is moved into the daemon's folder, where a drive is a sparse file.
"""

import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from python.manual import BLOCKS, commands
from support.daemon import ROOT
from support.memory import MIB
from support.waiting import DEADLINE

ABSOLUTE_PATH = re.compile(r"""(?<=[\s="'>])/(?:dev|etc|mnt|run|srv|var)/[^\s"')]*""")

POOL = ("ringway bdev create uring drive --path /dev/drive", "ringway store create pool drive")
VM1 = (*POOL, "ringway volume create pool/vm1 8M")
MONDAY = (*VM1, "ringway volume snapshot pool/vm1 monday")
GOLDEN = (*POOL, "ringway volume create pool/golden 8M", "ringway volume freeze pool/golden")
DISK1 = ("ringway bdev create null disk1 --size 8M",)
KEY = "(umask 077; openssl rand -hex 32 >{})".format
QCOW2 = "qemu-img create -q -f qcow2 {} 8M".format


@dataclass(frozen=True)
class Walk:
    """The blocks under some headings of a page, after the commands that the page takes as `given`.

    Lines that contain any of `without` are left out, and the second text of `swap` replaces the
    first. At the end the output of `ringway LISTING` has each word of `shows`.
    """

    page: str
    anchors: str
    listing: str
    shows: str
    given: tuple = ()
    without: tuple = ()
    swap: tuple = ("", "")

    @property
    def blocks(self):
        return [b for b in BLOCKS if b.page == self.page and b.anchor in self.anchors.split()]


WALKS = [
    Walk("README.md", "serve-a-disk", "disk list", "pool/vm1", without=("make deb",)),
    Walk("docs/cli.md", "the-ringway-command", "disk list", "pool/vm1 pool/vm2"),
    Walk(
        "docs/volumes.md",
        "logical-volumes space a-full-store damage",
        "volume list",
        "pool/golden pool/monday pool/vm1",
        given=(QCOW2("debian.qcow2"),),
    ),
    Walk(
        "docs/volumes.md",
        "snapshots",
        "snapshot list",
        "pool/monday pool/vm1@tuesday pool/db-data@monday fast/db-log@monday",
        given=(
            *VM1,
            "ringway bdev create uring second --path /dev/second",
            "ringway store create fast second",
            "ringway volume create pool/db-data 8M",
            "ringway volume create fast/db-log 8M",
        ),
        without=("--domain",),
    ),
    Walk(
        "docs/backup.md",
        "import-export-and-backup export",
        "volume list",
        "pool/golden pool/restored@monday pool/restored@tuesday",
        given=(*VM1, QCOW2("debian-13-generic-amd64.qcow2")),
    ),
    Walk(
        "docs/tenants.md",
        "tenants quotas snapshots-by-policy",
        "volume label pool/vm1",
        "keep-snapshots=24h7d4w",
        given=(*GOLDEN, "ringway volume create pool/vm1 8M"),
    ),
    Walk(
        "docs/tenants.md",
        "removing-a-tenant",
        "volume list",
        "pool/vm1",
        given=(*VM1, "ringway volume create pool/acme-web 8M --label tenant=acme"),
    ),
    Walk(
        "docs/billing.md",
        "billing",
        "usage --by tenant --since february.json",
        "acme",
        given=(
            *POOL,
            "ringway volume create pool/web 8M --label tenant=acme --disk web",
            "ringway usage --by tenant --json >january.json",
        ),
    ),
    Walk("docs/raid.md", "mirrors-and-stripes replacing-a-drive", "raid list", "md online"),
    Walk(
        "docs/moving.md",
        "moving-volumes-between-stores",
        "volume list",
        "new/vm1 new/vm2",
        given=(
            *(f"ringway bdev create uring {name} --path /dev/{name}" for name in "ab"),
            "ringway store create old a",
            "ringway store create new b",
            *(f"ringway volume create old/{name} 8M" for name in ("vm1", "vm2")),
        ),
    ),
    Walk(
        "docs/jobs.md",
        "jobs",
        "job list",
        "copy done",
        given=(
            *POOL,
            "openssl rand 16777216 >golden.raw",
            # An import would be job 1.
            "ringway volume create pool/golden 16M",
            "ringway nbd create pool/golden /run/golden.nbd --writable",
            "nbdcopy golden.raw 'nbd+unix:///?socket=/run/golden.nbd'",
            "ringway nbd delete /run/golden.nbd",
            "ringway bdev create uring spare --path /dev/spare",
        ),
        # The copy must still run when its rate is raised.
        swap=("200M", "1M"),
    ),
    Walk(
        "docs/nbd.md",
        "nbd-exports",
        "volume list",
        "pool/tuesday",
        given=(*MONDAY, "ringway volume snapshot pool/vm1 tuesday"),
    ),
    Walk(
        "docs/encryption.md",
        "encryption changing-a-key",
        "luks list",
        "pool/vm1 /srv/keys/moved",
        given=(
            *POOL,
            KEY("/etc/ringway/keys/acme2"),
            KEY("/mnt/recovery"),
            "cp -p /etc/ringway/keys/acme2 /srv/keys/moved",
        ),
        without=("ringway restart",),
    ),
    Walk(
        "docs/encryption.md",
        "luks-bdevs",
        "store list",
        "pool clear",
        given=(KEY("/etc/ringway/keys/drive"), "ringway bdev create uring nvme0n1 --path /dev/a"),
    ),
    Walk(
        "docs/density.md",
        "rate-limits sharing-a-drive",
        "limit list",
        "disk1 vm1 pool/db hdd0",
        given=(
            *DISK1,
            "ringway bdev create uring hdd0 --path /dev/hdd",
            "ringway store create pool hdd0",
            "ringway volume create pool/db 8M",
        ),
    ),
    Walk("docs/scsi.md", "vhost-user-scsi", "disk list", "scsi disk1", DISK1, ("qemu-system",)),
    Walk(
        "docs/transports.md",
        "client-mode",
        "disk list",
        "disk1",
        given=DISK1,
        without=("qemu-system",),
        swap=('"owner": "vm1"', f'"owner": "{os.getuid()}"'),
    ),
    Walk("docs/survival.md", "live-migration", "bdev list", "vm1"),
]

# Examples that need more than a daemon and some files, and the tests that have what they need.
ELSEWHERE = {
    "docs/apply.md": "tests/python/test_apply.py",
    "docs/bench.md": "tests/bench",
    "docs/ceph.md": "tests/remote/ceph",
    "docs/encryption.md#with-other-tools": "tests/luks",
    "docs/from-spdk.md": "tests/from_spdk",
    "docs/install.md": "tests/fleet",
    "docs/lazy-images.md": "tests/python/test_lazy_volumes.py",
    "docs/libvirt.md": "tests/libvirt",
    "docs/microvms.md": "tests/python/test_microvms.py",
    "docs/migration.md": "tests/move",
    "docs/monitoring.md": "tests/python/test_monitoring.py",
    "docs/moving.md#after-a-crash": "tests/move",
    "docs/nbd-disks.md": "tests/bdev/test_nbd.py",
    "docs/nvme-tcp.md": "tests/nvme/tcp",
    "docs/nvme.md": "tests/nvme",
    "docs/performance.md": "tests/bench",
    "docs/qemu.md": "tests/libvirt/test_qemu_args.py",
    "docs/rpc.md": "tests/python/test_cli.py",
}


class Reader:
    """Types what the manual shows, in a folder of its own, and says yes to each question."""

    def __init__(self, op):
        self.op, self.root = op, op.daemon.dir

    def _move_path(self, match):
        path = Path(f"{self.root}{match[0]}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if match[0].startswith("/dev/") and not path.exists():
            with path.open("wb") as drive:
                drive.truncate(128 * MIB)
        return str(path)

    def type(self, line):
        line = ABSOLUTE_PATH.sub(self._move_path, line)
        # The service has each file in /etc/ringway/keys as a credential.
        line = re.sub(r"(?<=--key-file )key_", f"{self.root}/etc/ringway/keys/", line)
        words = commands(line)[0]
        if words[0] != "ringway":
            subprocess.run(["sh", "-ec", line], check=True, timeout=DEADLINE)
            return
        # Into a pipe, top would report for ever.
        output = self.op.ok(shlex.join(words[1:] + ["-n1", "-i0.1"] * (words[1] == "top")), "y\n")
        if redirected := re.search(r" >(\S+)", line):
            Path(redirected[1]).write_text(output)


@pytest.fixture
def reader(op, monkeypatch):
    monkeypatch.chdir(op.daemon.dir)
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda self: self.mode == "r")
    return Reader(op)


@pytest.mark.parametrize("walk", WALKS, ids=lambda w: f"{Path(w.page).stem}-{w.anchors.split()[0]}")
def test_an_example_runs(reader, walk):
    assert {block.anchor for block in walk.blocks} == set(walk.anchors.split())
    lines = [line for block in walk.blocks for line in block.lines]
    for line in (*walk.given, *lines):
        if not any(text in line for text in walk.without):
            reader.type(line.replace(*walk.swap))
    listing = reader.op.ok(walk.listing)
    assert [text for text in walk.shows.split() if text not in listing] == [], listing


def test_no_example_is_forgotten():
    walked = [block for walk in WALKS for block in walk.blocks]
    forgotten = [
        f"{block.page}#{block.anchor}"
        for block in BLOCKS
        if any(words[0] == "ringway" for line in block.lines for words in commands(line))
        and block not in walked
        and not {block.page, f"{block.page}#{block.anchor}"} & ELSEWHERE.keys()
    ]
    assert forgotten == []
    assert [path for path in ELSEWHERE.values() if not (ROOT / path).exists()] == []
