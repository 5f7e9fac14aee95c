"""Makes the files in data/ anew, with a real SPDK.

    SPDK_VHOST=PATH PYTHONPATH=tests:qemu build/venv/bin/python -m from_spdk.record [PART]...

What a volume must hold is what SPDK reads from it, after it has opened a copy of the store.
"""

import json
import lzma
import sys
import tempfile
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from from_spdk import moving
from from_spdk.peer import running_spdk
from from_spdk.recorded import BLOCK, DATA, digest, volumes_of
from ringway import RpcError, TransportError
from support.blk import SECTOR, Disk, Op, extent
from support.memory import KIB, MIB
from support.waiting import wait_until

PIECE = 64 * KIB
# Of a larger volume, only the start of each WIDE_STEP is written and read.
WHOLLY_READ = 64 * MIB
WIDE_STEP = 2 * MIB


def save(name, data, facts):
    (DATA / f"{name}.img.xz").write_bytes(lzma.compress(data, preset=9 | lzma.PRESET_EXTREME))
    (DATA / f"{name}.json").write_text(json.dumps(facts, indent=1, ensure_ascii=False) + "\n")


class Workshop:
    """The store `lvs` on a new file."""

    def __init__(self, spdk, size, block_size, cluster, slow=False):
        self.spdk, self.rpc, self.block_size = spdk, spdk.rpc, block_size
        self.path = spdk.folder / "store.img"
        self.path.write_bytes(bytes(size))
        base = self.rpc("bdev_aio_create", name="file", filename="store.img", block_size=block_size)
        if slow:
            waits = {f"{k}_{op}_latency": 0 for k in ("avg", "p99") for op in ("read", "write")}
            base = self.rpc("bdev_delay_create", base_bdev_name=base, name="slow", **waits)
        geometry = {"cluster_sz": cluster, "num_md_pages_per_cluster_ratio": 40}
        self.rpc("bdev_lvol_create_lvstore", bdev_name=base, lvs_name="lvs", **geometry)

    def create(self, name, mib, thin=True):
        self.rpc(
            "bdev_lvol_create", lvs_name="lvs", lvol_name=name, size_in_mib=mib, thin_provision=thin
        )

    def do(self, verb, name, **params):
        self.rpc(f"bdev_lvol_{verb}", name=f"lvs/{name}", **params)

    def snapshot(self, name, snapshot):
        self.rpc("bdev_lvol_snapshot", lvol_name=f"lvs/{name}", snapshot_name=snapshot)

    def clone(self, snapshot, name):
        self.rpc("bdev_lvol_clone", snapshot_name=f"lvs/{snapshot}", clone_name=name)

    def write(self, name, *offsets, size=BLOCK, text=None):
        with connected(self.spdk, name) as disk:
            for offset in offsets:
                word = text or f"{name}:{offset}:{size};".encode()
                disk.write(offset // SECTOR, (word * size)[:size])


@contextmanager
def connected(spdk, name):
    def is_deleted():
        with suppress(RpcError):
            return spdk.rpc("vhost_delete_controller", ctrlr="vm")

    spdk.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=f"lvs/{name}")
    with closing(Disk(spdk.socket("vm")).open()) as disk:
        yield disk
    wait_until(is_deleted, "SPDK to let the controller go")


def read_back(folder, data, block_size):
    (folder / "copy.img").write_bytes(data)
    with running_spdk(folder) as spdk:
        spdk.rpc("bdev_aio_create", name="file", filename="copy.img", block_size=block_size)
        spdk.rpc("bdev_wait_for_examine")
        volumes = volumes_of(spdk.rpc)
        for name, volume in volumes.items():
            size = volume["num_blocks"] * block_size
            step, length = (PIECE, PIECE) if size <= WHOLLY_READ else (WIDE_STEP, BLOCK)
            with connected(spdk, name) as disk:
                pieces = ((at, disk.read(at // SECTOR, length)) for at in range(0, size, step))
                volume["digest"] = digest(pieces)
    return volumes


def grow_tree(shop):
    """With clusters of 16 KiB, an extent page covers 8 MiB."""
    shop.create("thick", 1, thin=False)
    shop.write("thick", 0, 500 * KIB + 512, MIB - 512, size=512)
    shop.do("resize", "thick", size_in_mib=2)
    shop.write("thick", 2 * MIB - BLOCK)
    shop.create("gone", 1, thin=False)
    shop.write("gone", 0, size=PIECE)
    shop.do("delete", "gone")
    shop.create("empty", 9)
    shop.create("thin", 20)
    shop.write("thin", 0, 17 * MIB - BLOCK, size=PIECE)
    shop.do("resize", "thin", size_in_mib=28)
    shop.write("thin", 21 * MIB, 28 * MIB - BLOCK)
    shop.rpc("bdev_lvol_rename", old_name="lvs/thin", new_name="dünn 盘")
    shop.create("frozen", 1)
    shop.write("frozen", BLOCK)
    shop.do("set_read_only", "frozen")

    shop.create("vm", 12)
    shop.write("vm", 0, MIB, 3 * MIB, 5 * MIB, 8 * MIB - BLOCK, 11 * MIB, size=PIECE)
    shop.snapshot("vm", "golden")
    for index, day in enumerate(["monday", "tuesday", "wednesday"], 1):
        shop.write("vm", index * BLOCK, (5 + index) * MIB)
        shop.snapshot("vm", day)
    shop.do("delete", "tuesday")
    shop.write("vm", 3 * MIB + 512, size=512)

    for name in ("zeroed", "grown", "shrunk", "inflated"):
        shop.clone("golden", name)
    shop.write("zeroed", MIB, size=PIECE, text=b"\0")
    shop.write("zeroed", 3 * MIB + BLOCK, text=b"\0")
    with connected(shop.spdk, "zeroed") as disk:
        disk.finish([disk.submit(Op.DISCARD, 0, extent(5 * MIB // SECTOR, PIECE // SECTOR))])
    shop.do("resize", "grown", size_in_mib=18)
    shop.write("grown", 12 * MIB - BLOCK, 17 * MIB, size=2 * BLOCK)
    shop.do("resize", "shrunk", size_in_mib=4)
    shop.write("shrunk", MIB)
    shop.snapshot("shrunk", "small")
    shop.do("resize", "shrunk", size_in_mib=12)
    shop.write("shrunk", 10 * MIB)
    shop.do("resize", "inflated", size_in_mib=2)
    shop.do("inflate", "inflated")
    shop.create("was-thick", 1, thin=False)
    shop.write("was-thick", 0)
    shop.snapshot("was-thick", "of-thick")


def grow_wide(shop):
    """It has so many extent pages that their list takes a second page."""
    shop.create("wide", 1100)
    shop.write("wide", *range(0, 1100 * MIB, WIDE_STEP))


def grow_external(shop):
    shop.rpc("bdev_null_create", name="origin", num_blocks=2048, block_size=512)
    shop.rpc("bdev_lvol_clone_bdev", bdev="origin", lvs_name="lvs", clone_name="lazy")
    shop.snapshot("lazy", "lazy-base")
    for name in ("plain", "a/b"):
        shop.create(name, 1)
        shop.write(name, 0)


def states_during(shop, action):
    """With slow writes, each state of the file is what a kill at that moment would leave."""
    states = [shop.path.read_bytes()]
    (thread := threading.Thread(target=action)).start()
    while thread.is_alive():
        if (now := shop.path.read_bytes()) != states[-1] and now == shop.path.read_bytes():
            states.append(now)
    return states[1:]


def recovered(folder, state):
    """None where SPDK dies of the store that it has left."""
    with suppress(TransportError):
        return read_back(folder, state, 512)


def record_cuts(folder):
    with running_spdk(folder) as spdk:
        shop = Workshop(spdk, 2 * MIB, 512, 16 * KIB, slow=True)
        shop.create("vm", 9)
        shop.write("vm", 0, MIB, 8 * MIB)
        shop.snapshot("vm", "old")
        shop.write("vm", BLOCK, 2 * MIB)
        for kind in ("p99_write", "avg_write"):
            wait = {"latency_type": kind, "latency_us": 100_000}
            spdk.rpc("bdev_delay_update_latency", delay_bdev_name="slow", **wait)
        states = [
            *states_during(shop, lambda: shop.snapshot("vm", "new")),
            *states_during(shop, lambda: shop.do("delete", "old")),
            *states_during(shop, lambda: shop.do("delete", "new")),
            *states_during(shop, lambda: shop.do("resize", "vm", size_in_mib=11)),
        ]
    save("cut", b"".join(states), [recovered(folder, state) for state in states])


def record_stores(folder):
    for name, grow, size, block_size, cluster in [
        ("tree", grow_tree, 12 * MIB, 512, 16 * KIB),
        ("wide", grow_wide, 10 * MIB, 4096, 4 * KIB),
        ("external", grow_external, 2 * MIB, 512, 16 * KIB),
    ]:
        with running_spdk(folder) as spdk:
            grow(shop := Workshop(spdk, size, block_size, cluster))
            spdk.stop()
        save(name, data := shop.path.read_bytes(), read_back(folder, data, block_size))
    with running_spdk(folder) as spdk:
        grow_tree(shop := Workshop(spdk, 12 * MIB, 512, 16 * KIB))
    save("killed", data := shop.path.read_bytes(), read_back(folder, data, 512))


def record_guest(folder):
    seen = moving.live_on_spdk(folder)
    config = json.loads((folder / "spdk.json").read_text())
    save("host", (folder / "old.img").read_bytes(), {"seen": seen, "config": config})


if __name__ == "__main__":
    DATA.mkdir(exist_ok=True)
    parts = {"stores": record_stores, "cuts": record_cuts, "guest": record_guest}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory(dir="/tmp") as path:
            parts[part](Path(path))
