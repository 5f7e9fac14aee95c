"""Quotas: the space that the volumes and snapshots with one label may take of a store."""

from typing import Any, ClassVar

from ringway.client import Client
from ringway.desired import fields
from ringway.desired.fields import Field, Fields
from ringway.desired.host import Host
from ringway.desired.kinds import Kind, Removal
from ringway.desired.model import Item, Items, Key, store_of
from ringway.errors import if_offered
from ringway.labels import parse_label
from ringway.units import MIB, round_up


def _label(value: Any) -> str:
    return "=".join(parse_label(fields.text(value)))


class Quotas(Kind):
    """One is named STORE/KEY=VALUE."""

    section = "quotas"
    # A volume may need the room that a larger quota gives.
    is_storage = is_stored = True
    fields: ClassVar[Fields] = {
        "size": fields.size_field("The most that they may take together.", required=True)
    }

    def name_fields(self) -> Fields:
        return {
            "store": Field(fields.store_name, required=True),
            "label": Field(_label, required=True),
        }

    def bases(self, item: Item) -> list[Key]:
        return [store_of(item.name)]

    def read(self, host: Host) -> None:
        for quota in if_offered(host.client.bdev_lvol_get_quotas) or []:
            name = f"{host.renamed(quota['lvs_name'])}/{quota['label']}"
            host.add(Key("quota", name), {"size": quota["size"]})

    def normalised(self, item: Item, host: Host) -> Item:
        return item.having(size=round_up(item.settings["size"], MIB))

    def obstacle(self, item: Item, host: Host, wanted: Items, may_appear: bool) -> str | None:
        store, stem = store_of(item.name), item.name.partition("=")[0] + "="
        others = (key for key in wanted if key.kind == "quota" and store_of(key.name) == store)
        if not (first := next(others)).name.startswith(stem):
            return f"all quotas of a store go by one key, and {first} has another"
        return None

    def create(self, client: Client, item: Item) -> None:
        store, _, label = item.name.partition("/")
        client.bdev_lvol_set_quota(store, label, item.settings["size"] // MIB)

    def remove(self, client: Client, item: Item, how: Removal) -> None:
        self.create(client, item.having(size=0))


kind = Quotas()
