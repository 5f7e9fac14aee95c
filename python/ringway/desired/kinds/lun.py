"""The LUNs of SCSI controllers, which a document lists under their disk."""

from dataclasses import replace
from typing import ClassVar

from ringway.client import Client
from ringway.desired import holders
from ringway.desired.fields import Field, Fields, Settings, choice, flag_field, integer
from ringway.desired.host import Host
from ringway.desired.kinds import Gap, Kind, Removal, _serving
from ringway.desired.model import Item, Items, Key, disk_of, is_unseen_volume, lun_address, lun_key
from ringway.errors import RefusedError

SERIAL_BYTES_MAX = 36
LUN_ADDRESS = {
    "target": Field(integer(0, 254), "The SCSI target.", required=True),
    "lun": Field(integer(0, 255), "The LUN in that target.", default=0),
}


class Luns(Kind):
    title = "LUN"
    saved_methods = ("vhost_scsi_controller_add_target",)
    fields: ClassVar[Fields] = {
        **_serving.fields_with(SERIAL_BYTES_MAX),
        "shared": flag_field("Other SCSI controllers may serve the bdev too."),
        "identity": Field(choice("ringway", "spdk"), "Whose names for the disk the guest sees."),
    }

    def bases(self, item: Item) -> list[Key]:
        return [disk_of(item)]

    def read_call(self, host: Host, method: str, params: Settings, missing: str | None) -> None:
        key = lun_key(params["ctrlr"], params["scsi_target_num"], params.get("lun", 0))
        settings = _serving.read(host, params["bdev_name"], params)
        settings["identity"] = params.get("identity")
        host.add(
            key, settings | _serving.flags(params, "shared"), missing, serial=settings["serial"]
        )

    def read(self, host: Host) -> None:
        for controller in host.controllers:
            for target in controller["backend_specific"].get("scsi", []):
                for lun in target["luns"]:
                    key = lun_key(controller["ctrlr"], target["id"], lun["id"])
                    if item := host.items.get(key):
                        host.items[key] = replace(item, facts={"serial": None, **lun})
        _serving.mark_shared_serials(host)

    def completed(self, item: Item, found: Item | None, host: Host, final: Items) -> Item:
        _, target, lun = lun_address(item)
        if not found and (old := final[disk_of(item)].renamed_from):
            found = host.items.get(lun_key(old, target, lun))
        return _serving.completed(item, found, host, final, "identity")

    def gap(self, wanted: Item, found: Item, host: Host) -> Gap:
        keys = _serving.that_count(self.differing(wanted, found), wanted, found, host)
        if "identity" in keys and found.facts.get("identity") in (
            None,
            wanted.settings["identity"],
        ):
            keys.remove("identity")
        return Gap(keys, "replace")

    def create(self, client: Client, item: Item) -> None:
        disk, target, lun = lun_address(item)
        own = _serving.params(item, "identity") | {"shared": item.settings["shared"]}
        bdev = item.settings["bdev"]
        client.vhost_scsi_controller_add_target(disk, target, bdev, lun=lun, **own)

    def remove(self, client: Client, item: Item, how: Removal) -> None:
        disk, target, lun = lun_address(item)
        if not how.unplug and (vm := holders.running_vm(client.vhost_get_controllers(disk)[0])):
            raise RefusedError(f"{vm} to '{disk}'; --unplug takes the LUN from it")
        client.vhost_scsi_controller_remove_target(disk, target, lun=lun)

    def forget(self, client: Client, item: Item) -> None:
        if is_unseen_volume(item.bdev):
            # A volume that is gone. By its controller, the other missing LUNs would go too.
            client.state_forget(item.bdev)
        else:
            client.state_forget(ctrlr=disk_of(item).name)


kind = Luns()
