"""`ringway apply` stacks any bdev on any other, in whatever order the file has them."""

import json

import pytest

from support.waiting import wait_until

DATA = b"precious" * 512


def on_split(below, level, size):
    return {"splits": [{"bdev": below, "count": 1}]}, f"{below}p0"


def on_volume(below, level, size):
    store = {"name": f"s{level}", "bdev": below, "cluster_size": "256K"}
    volume = {"name": f"s{level}/v", "size": size}
    return {"stores": [store], "volumes": [volume]}, volume["name"]


def drive(name, size):
    return {"name": name, "type": "uring", "path": f"{{dir}}/{name}.img", "size": size}


def on_stripe(below, level, size):
    return {"bdevs": [{"name": f"r{level}", "type": "raid0", "legs": [below]}]}, f"r{level}"


def on_mirror(below, level, size):
    mirror = {"name": f"m{level}", "type": "raid1", "legs": [below, f"d{level}"]}
    return {"bdevs": [mirror, drive(f"d{level}", size)]}, mirror["name"]


LAYERS = {"s": on_split, "v": on_volume, "m": on_mirror, "r": on_stripe}
# Each layer is directly on each other one, and on its own kind, somewhere in these.
STACKS = ["ssvvmmrr", "vsmsrs", "mvrvs", "rm"]


def stack(letters):
    """A document whose entries are listed from the top down."""
    sections = {"bdevs": [drive("d", "256M")]}
    top = "d"
    for level, letter in enumerate(letters):
        entries, top = LAYERS[letter](top, level, f"{200 - 20 * level}M")
        for section, listed in entries.items():
            sections[section] = listed + sections.get(section, [])
    served = {"disks": [{"name": "vm0", "bdev": top}], "limits": [{"bdev": top, "iops": "90k"}]}
    return json.dumps(served | sections)


@pytest.mark.parametrize("letters", STACKS)
def test_a_stack_is_made_dumped_waited_for_and_pruned(op, letters):
    text = stack(letters)
    op.apply(text)
    op.visit(DATA)
    dump = op.ok("dump")
    assert op.changes(dump, "--prune --destroy-data") == []

    op.daemon.stop()
    images = list(op.folder.glob("*.img"))
    for image in images:
        image.rename(image.with_suffix(".away"))
    op.daemon.start()
    for document in (text, dump, op.ok("dump")):
        assert op.changes(document, "--prune --destroy-data") == []
    for image in images:
        image.with_suffix(".away").rename(image)
    wait_until(lambda: not op.rpc("state_get_missing"), "the stack to be back")
    assert (op.ok("dump"), op.visit()) == (dump, DATA)

    assert "create bdev d" in op.apply(text.replace("uring", "aio"))
    assert op.visit() == DATA
    op.apply("{}", "--prune --destroy-data")
    assert (op.rig.bdev_names(), op.ok("dump")) == ([], "{}\n")


def test_a_store_grows_with_the_volume_that_it_is_on(op):
    text = stack("vv")
    op.apply(text)
    before = op.json("store list")[1]["size"]
    assert op.apply(text.replace("200M", "220M")) == ["grow volume s0/v"]
    assert op.json("store list")[1]["size"] > before
