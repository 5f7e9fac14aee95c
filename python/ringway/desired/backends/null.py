from ringway.client import Client
from ringway.desired.backends._memory import MemoryBackend
from ringway.desired.fields import Settings
from ringway.units import MIB


class Null(MemoryBackend):
    """A disk that drops all writes, for measuring."""

    create_method = "bdev_null_create"
    delete_method = "bdev_null_delete"

    def can_grow(self, wanted: Settings) -> bool:
        return bool(wanted["size"]) and wanted["size"] % MIB == 0

    def grow(self, client: Client, name: str, settings: Settings) -> None:
        client.bdev_null_resize(name, settings["size"] // MIB)


backend = Null()
