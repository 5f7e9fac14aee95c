"""The rate limits of one bdev, and its group."""

from typing import ClassVar

from ringway.client import Client
from ringway.desired.fields import Field, Fields, Settings, name
from ringway.desired.host import Host
from ringway.desired.kinds import Kind, Removal
from ringway.desired.model import Item, Key
from ringway.desired.sections import RATES, SHARES, rates_from_params, rates_to_params


class Limits(Kind):
    section = "limits"
    title = "limits of"
    name_key = "bdev"
    saved_methods = ("bdev_set_qos_limit",)
    fields: ClassVar[Fields] = {
        **RATES,
        **SHARES,
        "group": Field(name, "Share this group's limits too.", default=""),
    }

    def bases(self, item: Item) -> list[Key]:
        return [Key("group", item.settings["group"])]

    def read_call(self, host: Host, method: str, params: Settings, missing: str | None) -> None:
        settings = rates_from_params(params) | {"group": params.get("group", "")}
        settings |= {key: params.get(key, 0) for key in SHARES}
        host.add(Key("limit", host.name_of(params["name"])), settings, missing)

    def is_void(self, item: Item) -> bool:
        return not any(item.settings.values())

    def create(self, client: Client, item: Item) -> None:
        rates = rates_to_params(item.settings)
        client.bdev_set_qos_limit(item.name, group=item.settings["group"], **rates)

    def remove(self, client: Client, item: Item, how: Removal) -> None:
        nothing = rates_to_params(dict.fromkeys(RATES | SHARES, 0))
        client.bdev_set_qos_limit(item.name, group="", **nothing)


kind = Limits()
