from typing import Any, ClassVar

from ringway.client import Client
from ringway.desired import fields
from ringway.desired.backends import Backend
from ringway.desired.fields import Field, Fields, Settings
from ringway.errors import RefusedError, RpcError


def set_key(client: Client, name: str, **settings: Any) -> None:
    """Name another file for a key that the header has. A document changes no header."""
    try:
        client.bdev_luks_set_key(name, **settings)
    except RpcError as error:
        if error.reason != "key_wrong":
            raise
        way = "`ringway luks change-key` gives it a new key"
        raise RefusedError(f"{error.explained()} ({way})") from error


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
        "format": fields.flag_field("Write a header if it has none, and both its ends are zeros."),
        "uuid": fields.UUID_FIELD,
    }

    def params(self, settings: Settings) -> dict[str, Any]:
        own = {key: settings[key] for key in ("key_file", "allow_discards", "uuid")}
        return own | {"base_bdev": settings["bdev"]}

    def read(self, params: dict[str, Any], bdev: Any) -> Settings:
        return super().read(params, bdev) | {"bdev": params["base_bdev"]}

    def differences(self, wanted: Settings, found: Settings) -> list[str]:
        return super().differences(wanted | {"format": None}, found)

    def blank_base_problem(self, settings: Settings) -> str | None:
        return (
            None if settings["format"] else "it would have no LUKS header; declare `format: true`"
        )

    def create(self, client: Client, name: str, settings: Settings) -> None:
        try:
            super().create(client, name, settings)
            return
        except RpcError as error:
            if error.reason != "not_luks":
                raise
            if not settings["format"]:
                way = "`ringway luks format` writes one, and so does the setting `format`"
                raise RefusedError(f"{error.explained()} ({way})") from error
        try:
            client.bdev_luks_format(settings["bdev"], settings["key_file"])
        except RpcError as error:
            if error.reason != "holds_data":
                raise
            raise RefusedError(
                f"bdev '{settings['bdev']}' holds data, and no header that can be served; "
                "only `ringway luks format` writes one over data"
            ) from error
        super().create(client, name, settings)

    def can_change(self, keys: list[str]) -> bool:
        return set(keys) <= {"key_file", "allow_discards"}

    def change(self, client: Client, name: str, settings: Settings) -> None:
        set_key(
            client, name, key_file=settings["key_file"], allow_discards=settings["allow_discards"]
        )


backend = Luks()
