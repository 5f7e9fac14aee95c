"""Configuration files for the library."""

import json

from support.memory import MIB


def write_config(path, *calls):
    """Each call is a method's name and its parameters."""
    entries = [{"method": method, "params": params} for method, params in calls]
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": entries}]}))
    return path


def blank_file(path, mib):
    with path.open("wb") as file:
        file.truncate(mib * MIB)
    return path


def saved_store(start_daemon, folder):
    """Have a daemon make a store and a disk, and save its configuration as bdevs.json."""
    daemon = start_daemon()
    client = daemon.client
    client.bdev_uring_create("file", blank_file(folder / "store.img", 64))
    client.bdev_lvol_create_lvstore("file", "pool")
    client.bdev_lvol_create("pool", "volume", 32, thin_provision=True)
    client.bdev_lvol_snapshot("pool/volume", "frozen")
    client.vhost_create_blk_controller("disk", "pool/volume")
    names = [each["subsystem"] for each in client.framework_get_subsystems()]
    saved = [{"subsystem": name, "config": client.framework_get_config(name)} for name in names]
    (folder / "bdevs.json").write_text(json.dumps({"subsystems": saved}))
    daemon.stop()
    return folder / "bdevs.json"
