"""Where a new volume's data comes from: nowhere, a snapshot, a bdev or an image."""

import os

from ringway.client import Client
from ringway.desired import checks
from ringway.desired.host import Host, size_of
from ringway.desired.kinds import _encrypted
from ringway.desired.model import Item, Items, Key, store_of
from ringway.errors import RefusedError, RpcError
from ringway.units import MIB, exact_size, round_up


def mebibytes(size: int) -> int:
    return round_up(size, MIB) // MIB


def validate(item: Item) -> None:
    given = item.settings.get
    if given("readonly") and any(map(given, ("clone_of", "from_bdev", "image", "freeze"))):
        raise ValueError("readonly is for a volume that exists; to make one read-only, use freeze")
    if given("snapshot_of") and not given("readonly"):
        raise ValueError("a snapshot needs `readonly: true`")
    if given("uuid") and given("image"):
        raise ValueError("an import gives a volume its UUID; leave uuid out")
    if given("from_bdev"):
        if given("clone_of") or given("image") or given("raw"):
            raise ValueError("a volume from a bdev has no image, and is no clone of a snapshot")
        if not given("thin"):
            raise ValueError("a volume from a bdev is thin, until it is inflated")
        source = item.settings["from_bdev"]
        if "/" in source and store_of(source) == store_of(item.name):
            raise ValueError("its bdev is in the same store; make it a clone of a snapshot instead")
    elif given("image"):
        if given("clone_of") or not given("thin"):
            raise ValueError("a volume from an image is thin, and is no clone")
    elif given("raw") or given("freeze"):
        raise ValueError("raw and freeze are for a volume with an image, and freeze for from_bdev")
    elif given("clone_of"):
        if store_of(item.settings["clone_of"]) != store_of(item.name):
            raise ValueError("a clone must be in the store of its snapshot")
        if not given("thin"):
            raise ValueError("a clone is always thin")


def _unfit_source(item: Item, size: int, block_size: int) -> str | None:
    """Why a volume cannot be made from a bdev of these measures."""
    if item.settings.get("block_size") not in (None, block_size):
        return f"a volume has the block size of its bdev, {block_size}"
    if item.settings["size"] and round_up(item.settings["size"], MIB) < size:
        return f"a volume is no smaller than its bdev, {exact_size(size)}"
    return None


def _lazy_obstacle(item: Item, source: str, host: Host, wanted: Items) -> str | None:
    if bdev := host.bdevs.get(source):
        return _unfit_source(item, size_of(bdev), bdev["block_size"])
    if not checks.will_exist(source, host.items | wanted, host, set()):
        return f"there is no bdev '{source}'; declare it"
    return None


def _clone_obstacle(item: Item, host: Host, wanted: Items, may_appear: bool) -> str | None:
    size, origin = item.settings["size"], item.settings["clone_of"]
    key = Key("volume", origin)
    if not (snapshot := host.items.get(key)):
        declared = wanted[key].settings if key in wanted else {}
        if declared.get("readonly"):
            return None  # It is found, or is refused on its own line.
        is_made = any(map(declared.get, ("size", "image", "from_bdev")))
        if (block := item.settings.get("block_size")) and block != declared.get("block_size"):
            return f"a clone has the block size of its snapshot; declare it for '{origin}'"
        if declared.get("freeze") or (may_appear and not is_made):
            return None
        return f"there is no snapshot '{origin}'; import it, and make it read-only"
    if not snapshot.facts["is_read_only"]:
        return f"'{origin}' is writable; clone a snapshot of it, or run `ringway volume freeze`"
    if item.settings.get("block_size") not in (None, block := snapshot.settings["block_size"]):
        return f"a clone has the block size of its snapshot, {block}"
    cluster = host.items[store_of(origin)].settings["cluster_size"]
    if size and round_up(size, max(cluster, MIB)) < snapshot.settings["size"]:
        return f"a clone is no smaller than its snapshot, {exact_size(snapshot.settings['size'])}"
    return None


def obstacle(item: Item, host: Host, wanted: Items, may_appear: bool) -> str | None:
    """Why a volume that does not exist cannot be made."""
    if item.settings["clone_of"]:
        return _clone_obstacle(item, host, wanted, may_appear)
    if may_appear:
        return None
    if item.settings.get("readonly"):
        return (
            "it does not exist, and a file cannot bring back the data of a snapshot or a frozen "
            "volume; give it an `image` and `freeze` in place of `readonly`, or leave it out"
        )
    if image := item.settings.get("image"):
        return None if os.path.exists(image) else f"there is no image {image}"
    if item.source:
        return _lazy_obstacle(item, item.source, host, wanted)
    if not item.settings["size"]:
        return "it does not exist; give a size or an image, or import it"
    return None


def import_volume(client: Client, item: Item) -> None:
    from ringway.images.importing import import_image  # noqa: PLC0415

    size, raw = item.settings["size"], item.settings["raw"]
    block_size = item.settings["block_size"]
    imported = import_image(
        client,
        item.settings["image"],
        item.name,
        raw=raw,
        block_size=block_size,
        key_file=item.settings.get("key_file"),
        labels=item.settings.get("labels"),
    )
    try:
        has = size_of(client.bdev_get_bdevs(imported.uuid)[0])
        if size and round_up(size, MIB) < has:
            raise RefusedError(f"its image has {exact_size(has)}; declare at least that size")
        if item.settings.get("allow_discards"):
            client.bdev_luks_set_key(imported.uuid, allow_discards=True)
        _finish(client, item, imported.uuid, has)
    except (RpcError, RefusedError):
        for name in filter(None, imported):
            client.bdev_lvol_delete(name)
        raise


def _finish(client: Client, item: Item, uuid: str, has: int) -> None:
    if (item.settings["size"] or 0) > has:
        client.bdev_lvol_resize(uuid, mebibytes(item.settings["size"]))
    if item.settings.get("freeze"):
        client.bdev_lvol_set_read_only(uuid)


def create(client: Client, item: Item) -> None:
    """Make the volume whole, or not at all."""
    if item.settings.get("readonly"):
        raise RefusedError("it was not found, and its data cannot be made anew")
    if item.settings.get("image"):
        import_volume(client, item)
        return
    if item.settings.get("key_file"):
        _encrypted.create(client, item, create)
        return
    store, _, name = item.name.partition("/")
    size, origin = item.settings["size"], item.source or item.settings["clone_of"]
    own = {"lvol_uuid": item.settings.get("uuid"), "labels": item.settings.get("labels") or None}
    if own["lvol_uuid"] and any(v["alias"] == item.name for v in client.bdev_lvol_get_lvols(store)):
        # The daemon would take the call for a repeat, and a failure below would delete the volume.
        raise RefusedError(f"there is already a {item.key}")
    if not origin:
        thin, block = item.settings["thin"], item.settings.get("block_size")
        client.bdev_lvol_create(
            store, name, mebibytes(size), thin_provision=thin, block_size=block, **own
        )
        return
    (parent,) = client.bdev_get_bdevs(origin)
    if not item.source:
        uuid = client.bdev_lvol_clone(origin, name, **own)
    elif flaw := _unfit_source(item, size_of(parent), parent["block_size"]):
        raise RefusedError(flaw)
    else:
        uuid = client.bdev_lvol_clone_bdev(origin, store, name, **own)
    try:
        _finish(client, item, uuid, size_of(parent))
    except RpcError:
        client.bdev_lvol_delete(uuid)
        raise
