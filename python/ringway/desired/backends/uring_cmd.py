from typing import ClassVar

from ringway.desired import fields
from ringway.desired.backends._file import PathBackend
from ringway.desired.fields import Field, Fields, Settings


class UringCmd(PathBackend):
    """An NVMe namespace, by passthrough to the kernel's driver."""

    create_method = "bdev_uring_cmd_create"
    delete_method = "bdev_uring_cmd_delete"
    fields: ClassVar[Fields] = {
        "path": Field(fields.path, "A generic device, such as /dev/ng0n1.", required=True),
        "readonly": fields.READONLY_FIELD,
        "poll": fields.flag_field("Poll for completions. By default, where safe.", default=None),
        "uuid": fields.UUID_FIELD,
    }

    def can_grow(self, wanted: Settings) -> bool:
        return not wanted.get("size")

    def remark(self, wanted: Settings, found: Settings) -> str | None:
        if not self._is_renumbered(wanted, found):
            return None
        return (
            f"it stays on {found['path']}, since the kernel's names change between boots; "
            f"if {wanted['path']} is meant, delete the bdev first"
        )


backend = UringCmd()
