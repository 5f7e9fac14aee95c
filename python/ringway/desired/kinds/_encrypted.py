"""How an encrypted volume is made, read and changed."""

from collections.abc import Callable, Collection
from dataclasses import replace

from ringway import encryption
from ringway.client import Client
from ringway.desired import fields
from ringway.desired.backends.luks import set_key
from ringway.desired.fields import Field, Fields, Settings
from ringway.desired.host import size_of
from ringway.desired.model import Item
from ringway.errors import RefusedError, RingwayError
from ringway.units import MIB, exact_size, round_up

FIELDS: Fields = {
    "key_file": Field(
        fields.key_file,
        "Encrypt it with the key in this file on the host, or in this systemd credential.",
    ),
    "allow_discards": fields.flag_field(
        "Let discards free its space, which shows what its guest does not use.", default=None
    ),
    "luks_version": Field(
        fields.integer(1, 2), "Of a new header. By default 1 for blocks of 512 bytes, or else 2."
    ),
}
_LIVE = ("key_file", "allow_discards")


def validate(item: Item) -> None:
    given = item.settings.get
    if not given("key_file") and (given("allow_discards") or given("luks_version")):
        raise ValueError("allow_discards and luks_version are for a volume with a key_file")


def read(volume: Settings) -> Settings:
    """From an entry of bdev_lvol_get_lvols."""
    found = volume.get("encryption")
    return {key: found[key] for key in _LIVE} if found else {}


def update(client: Client, item: Item, keys: Collection[str]) -> None:
    if changed := {key: item.settings[key] for key in _LIVE if key in keys}:
        set_key(client, item.name, **changed)


def _as_copy(client: Client, item: Item, origin: str) -> Item:
    """A clone would read plaintext from its origin, so this volume gets all of that's data."""
    (bdev,) = client.bdev_get_bdevs(origin)
    size, given = size_of(bdev), item.settings
    if encryption.describe(client, origin) and "lvol" in bdev["driver_specific"]:
        raise RefusedError(f"{origin} is encrypted; make a clone of it in its own store")
    if round_up(given["size"] or size, MIB) < size:
        raise RefusedError(f"a copy of {origin} needs {exact_size(size)}")
    own = {
        "size": given["size"] or size,
        "block_size": given.get("block_size") or bdev["block_size"],
    }
    return replace(item, settings=given | own)


def create(client: Client, item: Item, create_plain: Callable[[Client, Item], None]) -> None:
    """Make it whole, or not at all. It has no image."""
    key_file, discards = item.settings["key_file"], item.settings.get("allow_discards")
    snapshot = item.settings["clone_of"]
    origin, plain = item.source or snapshot, {"key_file": None, "freeze": False}
    is_clone = bool(snapshot and encryption.describe(client, snapshot))
    if origin and not is_clone:
        item = _as_copy(client, item, origin)
        plain |= {"clone_of": None, "from_bdev": None}
    create_plain(client, Item(item.key, item.settings | plain))
    try:
        if is_clone:
            client.bdev_luks_set_key(item.name, key_file=key_file, allow_discards=discards)
        else:
            version = item.settings.get("luks_version")
            client.bdev_lvol_encrypt(item.name, key_file, version=version, allow_discards=discards)
        if origin and not is_clone:
            encryption.copy_in(client, origin, item.name, key_file)
        if item.settings.get("freeze"):
            client.bdev_lvol_set_read_only(item.name)
    except (RingwayError, KeyboardInterrupt):
        client.bdev_lvol_delete(item.name)
        raise
