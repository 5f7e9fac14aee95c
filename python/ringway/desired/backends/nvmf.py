import ipaddress
import os
import re
import time
from typing import Any, ClassVar

from ringway import fabrics
from ringway.client import Client
from ringway.desired import fields
from ringway.desired.backends import Backend, forced
from ringway.desired.fields import Field, Fields, Settings
from ringway.errors import RefusedError

NSID_MAX = 0xFFFFFFFE

_DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"
_ENGINES = {"bdev_uring_create": "uring", "bdev_uring_cmd_create": "uring_cmd"}


def _address(value: Any) -> str:
    try:
        address = str(ipaddress.ip_address(fields.text(value)))
    except ValueError:
        raise ValueError("write an IPv4 or IPv6 address, with no port or brackets") from None
    return fields.nqn(address)


def _target(settings: Settings) -> fabrics.Target:
    keys = ("transport", "address", "port", "nqn", "host_nqn")
    return fabrics.Target(**{key: settings[key] for key in keys})


def _engine(client: Client, name: str) -> str:
    (bdev,) = client.bdev_get_bdevs(name)
    return "uring_cmd" if "uring_cmd" in bdev["driver_specific"] else "uring"


class Nvmf(Backend):
    """A namespace of an NVMe over Fabrics target, which the kernel connects."""

    create_method = "bdev_uring_create"
    delete_method = "bdev_uring_delete"
    borrows_method = True
    fields: ClassVar[Fields] = {
        "transport": Field(fields.choice("tcp", "rdma"), "tcp or rdma.", default="tcp"),
        "address": Field(_address, "The target's IP address.", required=True),
        "port": Field(fields.integer(1, 65535), "The target's port.", default=4420),
        "nqn": Field(fields.nqn, "The subsystem's NQN.", required=True),
        "nsid": Field(fields.integer(1, NSID_MAX), "The namespace's number.", default=1),
        "host_nqn": Field(fields.nqn, "This host's NQN. By default, that in /etc/nvme/hostnqn."),
        "identity": Field(fields.text, "Refuse a namespace that has another WWID."),
        "engine": Field(
            fields.choice(*_ENGINES.values()), "uring, or uring_cmd: passthrough.", default="uring"
        ),
        "readonly": fields.READONLY_FIELD,
        "shared": fields.flag_field("Other hosts open it too, for live migration."),
        "uuid": fields.UUID_FIELD,
    }

    def validate(self, settings: Settings) -> None:
        if settings["nqn"] == _DISCOVERY_NQN:
            raise ValueError("that is the NQN for discovery; `nvme discover` lists the subsystems")
        if settings["shared"] and settings["engine"] != "uring":
            raise ValueError("only the engine uring can be shared")

    def recognises(self, method: str, params: dict[str, Any]) -> bool:
        return method in _ENGINES and bool(
            re.fullmatch(r"/dev/(nvme|ng)\d+n\d+", os.path.realpath(params["filename"]))
        )

    def read(self, params: dict[str, Any], bdev: Any) -> Settings:
        """The path by which it is reached is no part of a bdev: a namespace can have many."""
        settings = {
            key: params.get(key, self.fields[key].default) for key in ("readonly", "shared", "uuid")
        }
        # Only a passthrough bdev is saved without a block size.
        settings["engine"] = "uring" if "block_size" in params else "uring_cmd"
        facts = bdev["driver_specific"][settings["engine"]] if bdev else params
        # The daemon adds the NQN and the number to the WWID.
        settings["identity"] = (facts.get("identity") or "").partition(" nqn ")[0] or None
        names: set[str | None] = set()
        for namespace in fabrics.namespaces():
            if namespace.identity == settings["identity"]:
                settings |= {"nqn": namespace.nqn, "nsid": namespace.nsid}
                names |= {namespace.block_device, namespace.generic_device}
        # The kernel does not use a name again while the daemon has the old device open.
        return settings | {
            "is_cut_off": bool(bdev) and os.path.realpath(params["filename"]) not in names
        }

    def remark(self, wanted: Settings, found: Settings) -> str | None:
        if not found["is_cut_off"]:
            return None
        return "its namespace was disconnected, and its I/O fails until the daemon finds it again"

    def location(self, settings: Settings) -> str | None:
        return f"namespace {settings['nsid']} of {settings['nqn']}" if "nqn" in settings else None

    def _is_exchanged(self, wanted: Settings, found: Settings) -> bool:
        namespace = fabrics.find_namespace(wanted["nqn"], wanted["nsid"])
        return namespace is not None and namespace.identity != found["identity"]

    def differences(self, wanted: Settings, found: Settings) -> list[str]:
        keys = super().differences(wanted, found)
        return keys or (["identity"] if self._is_exchanged(wanted, found) else [])

    def obstacle(self, settings: Settings, found: Settings | None) -> str | None:
        namespace = fabrics.find_namespace(settings["nqn"], settings["nsid"])
        if namespace and settings["identity"] not in (None, namespace.identity):
            return f"{self.location(settings)} has the identity {namespace.identity}"
        if not found or settings["identity"] or self.location(found) == self.location(settings):
            return None
        other = f"is {namespace.identity}" if namespace else "is not connected"
        return (
            f"it is on {found['identity']}, but {self.location(settings)} {other}; "
            "to serve another namespace, declare its `identity`"
        )

    def preparation(self, settings: Settings) -> str | None:
        target = _target(settings)
        if not target.controllers():
            return f"connect to {target}"
        return f"have the kernel wait for ever for {target}" if target.time_limits() else None

    def prepare(self, settings: Settings) -> None:
        target, deadline = _target(settings), time.monotonic() + fabrics.NAMESPACE_TIMEOUT_S
        if not target.controllers():
            target.connect()
            fabrics.wait_for_namespace(target.nqn, settings["nsid"], deadline)
        target.lift_time_limits()

    def create(self, client: Client, name: str, settings: Settings) -> None:
        namespace = fabrics.wait_for_namespace(
            settings["nqn"], settings["nsid"], time.monotonic() + 2
        )
        if obstacle := self.obstacle(settings, None):
            raise RefusedError(obstacle)
        engine = settings["engine"]
        path = namespace.block_device if engine == "uring" else namespace.generic_device
        if path is None:
            raise RefusedError(
                f"{namespace.block_device} has no generic device; use the engine uring"
            )
        fabrics.wait_for_udev()
        options = {key: settings[key] for key in ("readonly", "shared", "uuid") if settings[key]}
        # With the identity, the daemon refuses another namespace that has just taken the name.
        client.call(
            f"bdev_{engine}_create",
            name=name,
            filename=path,
            identity=namespace.identity,
            **options,
        )

    def can_grow(self, wanted: Settings) -> bool:
        return not wanted.get("size")

    def grow(self, client: Client, name: str, settings: Settings) -> None:
        client.call(f"bdev_{_engine(client, name)}_rescan", name=name)

    def delete(self, client: Client, name: str, force: bool = False) -> None:
        client.call(f"bdev_{_engine(client, name)}_delete", name=name, **forced(force))


backend = Nvmf()
