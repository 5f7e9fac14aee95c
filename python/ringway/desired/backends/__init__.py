"""The types of bdev. The type `a` is the object `backend` of the module `a`, a Backend.

A module whose name starts with an underscore holds shared code. `ringway apply` and `ringway bdev`
both take their settings from here.
"""

import importlib
import pkgutil
from functools import cache
from typing import Any, ClassVar

from ringway.client import Client
from ringway.desired.fields import Fields, Settings


class Backend:
    """The first line of a subclass's docstring is its help.

    `settings` has every key of `fields`, with None for what was left out and has no default. Only
    create, delete, grow, change and prepare may change anything: a dry run calls all the others.
    They report a failure with a RingwayError.
    """

    fields: ClassVar[Fields]
    #: The method that the daemon saves such a bdev with, in framework_get_config.
    create_method: ClassVar[str]
    delete_method: ClassVar[str]
    #: Its data is gone when it is deleted.
    volatile: ClassVar[bool] = False
    #: It is a drive whose bdevs are NAMEn1, NAMEn2 and so on.
    has_namespaces: ClassVar[bool] = False
    #: It makes bdevs with another type's method. One that is not declared counts as that type's.
    borrows_method: ClassVar[bool] = False
    #: The setting that names the bdev which it is built on, or lists several.
    children_key: ClassVar[str | None] = None
    #: It serves on without some of those.
    is_redundant: ClassVar[bool] = False

    def validate(self, settings: Settings) -> None:
        """Raise ValueError for settings that do not go together. The host is not looked at."""

    def params(self, settings: Settings) -> dict[str, Any]:
        """The parameters of create_method, but for the name. Those that are None are left out."""
        return dict(settings)

    def recognises(self, method: str, params: dict[str, Any]) -> bool:
        """Whether a saved call makes a bdev of this type."""
        return method == self.create_method

    def read(self, params: dict[str, Any], bdev: Any) -> Settings:
        """The settings of a saved call. `bdev` is from bdev_get_bdevs, or None if it is missing.

        A key that is left out cannot be known, and is not compared.
        """
        return {key: params.get(key, field.default) for key, field in self.fields.items()}

    def identity(self, params: dict[str, Any]) -> object:
        """What ties a saved call to one device, which a new call might not reach; or None."""
        return params.get("identity")

    def differences(self, wanted: Settings, found: Settings) -> list[str]:
        """The keys that differ. Unless it can grow or change, the bdev is then made anew."""
        return [
            key for key in self.fields if wanted[key] not in (None, found.get(key, wanted[key]))
        ]

    def remark(self, wanted: Settings, found: Settings) -> str | None:
        """What the operator should know about a bdev that is left as it is."""
        return None

    def location(self, settings: Settings) -> str | None:
        """Where the data is, if it outlasts the bdev. Equal locations hold the same data."""
        return None

    def is_blank(self, settings: Settings) -> bool:
        """Whether create would make its storage too, which then holds nothing."""
        return False

    def obstacle(self, settings: Settings, found: Settings | None) -> str | None:
        """Why the bdev cannot be made or changed on this host, if that is known beforehand."""
        return None

    def blank_base_problem(self, settings: Settings) -> str | None:
        """Why it cannot be made on a bdev that holds nothing."""
        return None

    def preparation(self, settings: Settings) -> str | None:
        """What prepare would do, such as "connect to X", or None if the host is ready.

        It is asked for every declared bdev, also one that exists or is missing.
        """
        return None

    def prepare(self, settings: Settings) -> None:
        """Make the host ready. It runs before create, if there is a preparation."""

    def create(self, client: Client, name: str, settings: Settings) -> None:
        given = {key: value for key, value in self.params(settings).items() if value is not None}
        client.call(self.create_method, name=name, **given)

    def can_grow(self, wanted: Settings) -> bool:
        """Whether grow can reach a larger `size`."""
        return False

    def grow(self, client: Client, name: str, settings: Settings) -> None:
        """Grow to `size`. If that is None, take up the growth of what is behind the bdev."""
        client.call(self.create_method.replace("_create", "_rescan"), name=name)

    def can_change(self, keys: list[str]) -> bool:
        """Whether `change` closes these differences under a running guest."""
        return False

    def change(self, client: Client, name: str, settings: Settings) -> None:
        """Take a step toward the settings. It is called again while `differences` has any."""

    def delete(self, client: Client, name: str, force: bool = False) -> None:
        """With `force`, even under a connected VM."""
        client.call(self.delete_method, name=name, **forced(force))


def forced(force: bool) -> dict[str, bool]:
    """The daemon's `force`, which is sent only where the user has ordered it."""
    return {"force": True} if force else {}


@cache
def backends() -> dict[str, Backend]:
    """All types, by name."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {
        name: importlib.import_module(f"{__name__}.{name}").backend
        for name in names
        if not name.startswith("_")
    }
