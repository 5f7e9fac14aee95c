"""What the kinds that make bdevs share."""

from collections.abc import Iterator
from contextlib import contextmanager

from ringway.client import Client
from ringway.desired.host import size_of
from ringway.desired.kinds import Gap, Kind
from ringway.desired.model import Item
from ringway.errors import RefusedError
from ringway.results import Bdev, served_by
from ringway.units import exact_size

# How `claimed_by` begins for the lazy volumes that read from a bdev.
CLONES_CLAIM = "a clone in store "


def _times_served(client: Client, bdevs: set[str]) -> int:
    return sum(name in bdevs for each in client.vhost_get_controllers() for name in served_by(each))


class Storage(Kind):
    """A kind that makes bdevs."""

    is_storage = True

    def bdevs_of(self, client: Client, item: Item) -> list[Bdev]:
        raise NotImplementedError

    def check_unused(self, client: Client, item: Item, force: bool) -> None:
        """The daemon would delete a bdev under a stopped VM's disk, or under lazy volumes.

        `force` overlooks both.
        """
        bdevs = self.bdevs_of(client, item)
        users = [user for bdev in bdevs for user in bdev["claimed_by"]]
        overlooked = _times_served(client, {bdev["name"] for bdev in bdevs}) if force else 0
        clones = sum(user.startswith(CLONES_CLAIM) for user in users)
        if len(users) > overlooked + clones * force:
            advice = "inflate or delete" if clones == len(users) else "remove"
            raise RefusedError(f"{item.key} is in use by {', '.join(users)}; {advice} that first")


def no_shrinking(found: Item) -> Gap:
    size = exact_size(found.settings["size"])
    return Gap(["size"], "refuse", f"it has {size}, and is never shrunk; declare that size")


@contextmanager
def growing(client: Client, name: str) -> Iterator[None]:
    """Afterwards, grows the store on this bdev, and those on layers that have grown with it."""

    def sizes() -> dict[str, int]:
        stores = (each for each in client.bdev_lvol_get_lvstores() if each["state"] == "online")
        return {s["name"]: size_of(client.bdev_get_bdevs(s["base_bdev"])[0]) for s in stores}

    before = sizes()
    yield
    after, (bdev,) = sizes(), client.bdev_get_bdevs(name)
    for store in client.bdev_lvol_get_lvstores():
        size = after.get(store["name"])
        if size and (store["base_bdev"] == bdev["name"] or size > before.get(store["name"], size)):
            client.bdev_lvol_grow_lvstore(store["name"])
