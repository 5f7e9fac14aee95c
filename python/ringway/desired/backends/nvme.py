import re
from typing import Any, ClassVar

from ringway.desired.backends import Backend
from ringway.desired.fields import Field, Fields, Settings, text


def _address(value: Any) -> str:
    found = re.fullmatch(r"([0-9a-f]{4,8}:)?([0-9a-f]{2}:[01][0-9a-f]\.[0-7])", text(value).lower())
    if not found:
        raise ValueError("write a PCI address such as 0000:01:00.0; `ringway nvme list` has them")
    return (found[1] or "0000:") + found[2]


class Nvme(Backend):
    """A PCIe drive that is bound to vfio-pci. Its bdevs are NAMEn1, NAMEn2 and so on."""

    create_method = "bdev_nvme_attach_controller"
    delete_method = "bdev_nvme_detach_controller"
    has_namespaces = True
    fields: ClassVar[Fields] = {
        "address": Field(_address, "Its PCI address, such as 0000:01:00.0.", required=True),
        "serial": Field(text, "Refuse a drive that has another serial number."),
    }

    def params(self, settings: Settings) -> dict[str, Any]:
        return {
            "trtype": "PCIe",
            "traddr": settings["address"],
            "serial_number": settings["serial"],
        }

    def read(self, params: dict[str, Any], bdev: Any) -> Settings:
        serial = params.get("serial_number")
        if bdev:
            serial = bdev["driver_specific"]["nvme"][0]["ctrlr_data"]["serial_number"]
        return {"address": params["traddr"]} | ({"serial": serial} if serial else {})

    def location(self, settings: Settings) -> str | None:
        return str(settings["address"])

    def obstacle(self, settings: Settings, found: Settings | None) -> str | None:
        if found and found["address"] == settings["address"]:
            return (
                f"the drive there has the serial number {found.get('serial')}; "
                "if it was exchanged, delete the bdev first"
            )
        return None


backend = Nvme()
