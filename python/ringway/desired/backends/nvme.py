import re
from typing import Any, ClassVar

from ringway.desired.backends import Backend
from ringway.desired.fields import Field, Fields, Settings, choice, flag_field, text
from ringway.results import QUIRKS


def _address(value: Any) -> str:
    found = re.fullmatch(r"([0-9a-f]{4,8}:)?([0-9a-f]{2}:[01][0-9a-f]\.[0-7])", text(value).lower())
    if not found:
        raise ValueError("write a PCI address such as 0000:01:00.0; `ringway nvme list` has them")
    return (found[1] or "0000:") + found[2]


def _quirks(value: Any) -> tuple[str, ...]:
    return tuple(sorted(set(map(choice(*QUIRKS), value))))


class Nvme(Backend):
    """A PCIe drive that is bound to vfio-pci. Its bdevs are NAMEn1, NAMEn2 and so on."""

    create_method = "bdev_nvme_attach_controller"
    delete_method = "bdev_nvme_detach_controller"
    has_namespaces = True
    fields: ClassVar[Fields] = {
        "address": Field(_address, "Its PCI address, such as 0000:01:00.0.", required=True),
        "serial": Field(text, "Take only the drive with this serial number, wherever it is."),
        "pin_guest_memory": flag_field(
            "Save a copy. No VM on it may have a balloon or virtio-mem."
        ),
        "quirks": Field(
            _quirks, "Workarounds, beside its model's.", default=(), show=list, shape="array"
        ),
    }

    def params(self, settings: Settings) -> dict[str, Any]:
        return {
            "trtype": "PCIe",
            "traddr": settings["address"],
            "serial_number": settings["serial"],
            "pin_guest_memory": settings["pin_guest_memory"] or None,
            "quirks": list(settings["quirks"]) or None,
        }

    def recognises(self, method: str, params: dict[str, Any]) -> bool:
        return method == self.create_method and params["trtype"].lower() == "pcie"

    def read(self, params: dict[str, Any], bdev: Any) -> Settings:
        serial = params.get("serial_number")
        if bdev:
            serial = bdev["driver_specific"]["nvme"][0]["ctrlr_data"]["serial_number"]
        return {
            "address": params["traddr"],
            "pin_guest_memory": params.get("pin_guest_memory", False),
            "quirks": tuple(sorted(params.get("quirks", ()))),
        } | ({"serial": serial} if serial else {})

    def location(self, settings: Settings) -> str | None:
        return str(settings["address"])

    def obstacle(self, settings: Settings, found: Settings | None) -> str | None:
        serial = found and found["address"] == settings["address"] and found.get("serial")
        if not serial or serial == settings["serial"]:
            return None
        if settings["serial"]:
            return (
                f"the drive there has the serial number {serial}; "
                "if it was exchanged, delete the bdev first"
            )
        # It may have moved, and another drive may be at its address.
        return f"declare `serial: {serial}`, so that the same drive is attached again"


backend = Nvme()
