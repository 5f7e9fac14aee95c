from typing import Any, ClassVar

from ringway.client import Client
from ringway.desired import fields
from ringway.desired.backends import Backend
from ringway.desired.fields import Field, Fields, Settings


class Luks(Backend):
    """The plaintext of a LUKS device, which `ringway luks format` or another tool has made."""

    create_method = "bdev_luks_create"
    delete_method = "bdev_luks_delete"
    children_key = "bdev"
    fields: ClassVar[Fields] = {
        "bdev": fields.BDEV_FIELD,
        "key_file": Field(
            fields.key_file, "A file on the host, or a systemd credential.", required=True
        ),
        "allow_discards": fields.flag_field("Pass discards on, which shows what is not used."),
        "uuid": fields.UUID_FIELD,
    }

    def params(self, settings: Settings) -> dict[str, Any]:
        return {"base_bdev" if key == "bdev" else key: settings[key] for key in self.fields}

    def read(self, params: dict[str, Any], bdev: Any) -> Settings:
        return super().read(params, bdev) | {"bdev": params["base_bdev"]}

    def can_change(self, keys: list[str]) -> bool:
        return set(keys) <= {"key_file", "allow_discards"}

    def change(self, client: Client, name: str, settings: Settings) -> None:
        client.bdev_luks_set_key(
            name, key_file=settings["key_file"], allow_discards=settings["allow_discards"]
        )


backend = Luks()
