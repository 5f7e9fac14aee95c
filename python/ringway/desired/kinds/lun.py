"""The LUNs of SCSI controllers, which a document lists under their disk."""

from typing import ClassVar

from ringway.client import Client
from ringway.desired import holders
from ringway.desired.fields import Field, Fields, Settings, flag_field, integer
from ringway.desired.host import Host
from ringway.desired.kinds import Gap, Kind, Removal, _serving
from ringway.desired.model import Item, Key, disk_of, is_unseen_volume, lun_address, lun_key
from ringway.errors import RefusedError

LUN_ADDRESS = {
    "target": Field(integer(0, 254), "The SCSI target.", required=True),
    "lun": Field(integer(0, 255), "The LUN in that target.", default=0),
}


class Luns(Kind):
    title = "LUN"
    saved_methods = ("vhost_scsi_controller_add_target",)
    fields: ClassVar[Fields] = {
        **_serving.FIELDS,
        "shared": flag_field("Other SCSI controllers may serve the bdev too."),
    }

    def bases(self, item: Item) -> list[Key]:
        return [disk_of(item)]

    def read_call(self, host: Host, method: str, params: Settings, missing: str | None) -> None:
        key = lun_key(params["ctrlr"], params["scsi_target_num"], params.get("lun", 0))
        settings = _serving.read(host, params["bdev_name"], params)
        host.add(key, settings | _serving.flags(params, "shared"), missing)

    def gap(self, wanted: Item, found: Item, host: Host) -> Gap:
        return Gap(_serving.that_count(self.differing(wanted, found), wanted, host), "replace")

    def create(self, client: Client, item: Item) -> None:
        disk, target, lun = lun_address(item)
        flags = {key: item.settings[key] for key in ("readonly", "write_through", "shared")}
        bdev = item.settings["bdev"]
        client.vhost_scsi_controller_add_target(disk, target, bdev, lun=lun, **flags)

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
