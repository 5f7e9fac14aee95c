from typing import Any, ClassVar

from ringway.client import Client
from ringway.desired import fields
from ringway.desired.backends import Backend
from ringway.desired.fields import Field, Fields, Settings
from ringway.errors import RpcError
from ringway.units import MIB, round_up

DEFAULT_CONFIG_FILE = "/etc/ceph/ceph.conf"


def _user(value: Any) -> str:
    return fields.text(value).removeprefix("client.")


class Rbd(Backend):
    """A Ceph RBD image, which must exist."""

    create_method = "bdev_rbd_create"
    delete_method = "bdev_rbd_delete"
    fields: ClassVar[Fields] = {
        "pool": Field(fields.text, "The image's pool.", required=True),
        "image": Field(fields.text, "The image's name.", required=True),
        "user": Field(_user, "The Ceph user. By default, admin."),
        "config_file": Field(
            fields.path, f"Ceph's configuration. Without monitors, {DEFAULT_CONFIG_FILE}."
        ),
        "monitors": Field(fields.text, "The monitors' addresses, as in Ceph's mon_host."),
        "keyring": Field(fields.path, "The keyring file that has the user's key."),
        "size": fields.size_field("Grow the image to at least this size."),
        "block_size": fields.block_size_field(512),
        "readonly": fields.READONLY_FIELD,
        "shared": fields.flag_field("Other hosts open it too, for live migration."),
        "uuid": fields.UUID_FIELD,
    }

    def validate(self, settings: Settings) -> None:
        if settings["size"] and settings["readonly"]:
            raise ValueError("a read-only image is not grown; leave size out")

    def params(self, settings: Settings) -> dict[str, Any]:
        config = {"mon_host": settings["monitors"], "keyring": settings["keyring"]}
        return {
            "pool_name": settings["pool"],
            "rbd_name": settings["image"],
            "user_id": settings["user"],
            "config_file": self._config_file(settings),
            "config": {name: value for name, value in config.items() if value} or None,
            "block_size": settings["block_size"],
            "read_only": settings["readonly"] or None,
            "shared": settings["shared"] or None,
            "uuid": settings["uuid"],
        }

    @staticmethod
    def _config_file(settings: Settings) -> str | None:
        return settings["config_file"] or (None if settings["monitors"] else DEFAULT_CONFIG_FILE)

    def read(self, params: dict[str, Any], bdev: Any) -> Settings:
        config = params.get("config") or {}
        settings = {
            "pool": params["pool_name"],
            "image": params["rbd_name"],
            "user": params.get("user_id"),
            "config_file": params.get("config_file"),
            "monitors": config.get("mon_host"),
            "keyring": config.get("keyring"),
            "block_size": params["block_size"],
            "readonly": bool(params.get("read_only")),
            "shared": bool(params.get("shared")),
            "uuid": params.get("uuid"),
        }
        if bdev:
            settings["size"] = bdev["num_blocks"] * bdev["block_size"]
        return settings

    def differences(self, wanted: Settings, found: Settings) -> list[str]:
        if wanted["size"] and wanted["size"] <= found.get("size", 0):
            wanted = wanted | {"size": None}
        return super().differences(wanted, found)

    def location(self, settings: Settings) -> str | None:
        cluster = settings["monitors"] or self._config_file(settings)
        return f"{settings['pool']}/{settings['image']} in {cluster}"

    def create(self, client: Client, name: str, settings: Settings) -> None:
        super().create(client, name, settings)
        if not settings["size"]:
            return
        try:
            self.grow(client, name, settings)
        except RpcError:
            self.delete(client, name)
            raise

    def can_grow(self, wanted: Settings) -> bool:
        return True

    def grow(self, client: Client, name: str, settings: Settings) -> None:
        (bdev,) = client.bdev_get_bdevs(name=name)
        size = settings["size"] or 0
        is_smaller = bdev["num_blocks"] * bdev["block_size"] < size
        client.bdev_rbd_resize(name, round_up(size, MIB) // MIB if is_smaller else 0)


backend = Rbd()
