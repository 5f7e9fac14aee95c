"""What record.py has kept of SPDK 26.05: small stores that it wrote, and what it read from them."""

import hashlib
import json
import lzma
from functools import cache
from pathlib import Path

DATA = Path(__file__).parent / "data"
BLOCK = 4096


@cache
def facts(name):
    return json.loads((DATA / f"{name}.json").read_text())


@cache
def image(name):
    return lzma.decompress((DATA / f"{name}.img.xz").read_bytes())


def digest(pieces):
    """Of a volume, from (offset, data) in order. Blocks of zeros count as if they were left out."""
    result = hashlib.sha256()
    for offset, data in pieces:
        for at in range(0, len(data), BLOCK):
            if (block := data[at : at + BLOCK]) != bytes(BLOCK):
                result.update(b"%d:" % (offset + at) + block)
    return result.hexdigest()[:16]


def described(bdev):
    """The part of an entry of bdev_get_bdevs that must be the same in both programs."""
    own = bdev["driver_specific"]["lvol"]
    is_read_only = not bdev["supported_io_types"]["write"]
    return {
        "uuid": bdev["uuid"],
        "block_size": bdev["block_size"],
        "num_blocks": bdev["num_blocks"],
        "parent": own.get("base_snapshot"),
        "type": "read-only" if is_read_only else "thin" if own["thin_provision"] else "thick",
    }


def volumes_of(rpc):
    return {
        bdev["aliases"][0].partition("/")[2]: described(bdev)
        for bdev in rpc("bdev_get_bdevs")
        if bdev["product_name"] == "Logical Volume"
    }
