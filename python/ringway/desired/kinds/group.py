"""Groups, whose members share rate limits."""

from typing import ClassVar

from ringway.client import Client
from ringway.desired.fields import Fields, Settings
from ringway.desired.host import Host
from ringway.desired.kinds import Kind, Removal
from ringway.desired.model import Item, Key
from ringway.desired.sections import RATES, rates_from_params, rates_to_params


class Groups(Kind):
    section = "groups"
    saved_methods = ("bdev_set_qos_group",)
    is_joined = True
    renaming = "anew"
    fields: ClassVar[Fields] = RATES

    def read_call(self, host: Host, method: str, params: Settings, missing: str | None) -> None:
        host.add(Key("group", params["name"]), rates_from_params(params), missing)

    def create(self, client: Client, item: Item) -> None:
        client.bdev_set_qos_group(item.name, **rates_to_params(item.settings))

    def remove(self, client: Client, item: Item, how: Removal) -> None:
        client.bdev_delete_qos_group(item.name)


kind = Groups()
