import ipaddress
import re
from typing import Any, ClassVar

from ringway.client import Client
from ringway.desired import fields
from ringway.desired.backends import Backend
from ringway.desired.fields import Field, Fields, Settings, flag_field

PATHS_MAX = 8
DEFAULT_PORT = 4420

_PATH = re.compile(r"(?:\[(.+)\]|([0-9.]+))(?::([0-9]{1,5}))?|(\S+)")
_SECONDS = fields.integer(1, 1_000_000)
# The daemon's names of the settings that it takes as they are.
_PARAMS = {
    "nqn": "subnqn",
    "host_nqn": "hostnqn",
    "header_digest": "hdgst",
    "data_digest": "ddgst",
    "reconnect_delay_s": "reconnect_delay_sec",
    "fail_after_s": "fast_io_fail_timeout_sec",
    "remove_after_s": "ctrlr_loss_timeout_sec",
}


def _path_params(text: str) -> Settings:
    target, _, source = text.strip().partition(" from ")
    try:
        if not (found := _PATH.fullmatch(target)):
            raise ValueError(target)
        host = ipaddress.ip_address(found[1] or found[2] or found[4])
        own = {"hostaddr": str(ipaddress.ip_address(source))} if source else {}
    except ValueError:
        raise ValueError("write 192.0.2.1, 192.0.2.1:4420 or [2001:db8::1]:4420") from None
    if not 0 < (port := int(found[3] or DEFAULT_PORT)) <= 65535:
        raise ValueError("a port is from 1 to 65535")
    return {"traddr": str(host), "trsvcid": str(port), **own}


def _path_text(params: Settings) -> str:
    host = f"[{params['traddr']}]" if ":" in params["traddr"] else params["traddr"]
    source = f" from {params['hostaddr']}" if params.get("hostaddr") else ""
    return f"{host}:{params.get('trsvcid', DEFAULT_PORT)}{source}"


def _addresses(value: Any) -> tuple[str, ...]:
    """A list, or text with commas."""
    texts = value if isinstance(value, list | tuple) else fields.text(value).split(",")
    paths = tuple(_path_text(_path_params(fields.text(text))) for text in texts)
    if not 0 < len(paths) <= PATHS_MAX or len(set(paths)) < len(paths):
        raise ValueError(f"give from 1 to {PATHS_MAX} different addresses")
    return paths


def _saved_paths(params: Settings) -> tuple[str, ...]:
    return tuple(map(_path_text, [params, *params.get("other_paths", [])]))


class NvmeTcp(Backend):
    """An NVMe/TCP subsystem that the daemon connects. Its bdevs are NAMEn1, NAMEn2 and so on."""

    create_method = "bdev_nvme_attach_controller"
    delete_method = "bdev_nvme_detach_controller"
    has_namespaces = True
    fields: ClassVar[Fields] = {
        "addresses": Field(
            _addresses, "Its paths, each as ADDRESS[:PORT].", required=True, show=list
        ),
        "nqn": Field(fields.nqn, "The subsystem's NQN.", required=True),
        "host_nqn": Field(fields.nqn, "This host's NQN. By default, that in /etc/nvme/hostnqn."),
        "header_digest": flag_field("Check headers with CRC-32C."),
        "data_digest": flag_field("Check data with CRC-32C."),
        "reconnect_delay_s": Field(_SECONDS, "The pause after all paths have been tried."),
        "fail_after_s": Field(_SECONDS, "Fail requests once the target has been away so long."),
        "remove_after_s": Field(_SECONDS, "Remove its bdevs once it has been away so long."),
    }

    def params(self, settings: Settings) -> dict[str, Any]:
        first, *others = map(_path_params, settings["addresses"])
        own = {param: settings[key] for key, param in _PARAMS.items()}
        return {"trtype": "TCP", **first, "other_paths": others or None, **own}

    def recognises(self, method: str, params: dict[str, Any]) -> bool:
        return method == self.create_method and params["trtype"].lower() == "tcp"

    def read(self, params: dict[str, Any], bdev: Any) -> Settings:
        settings = {key: params.get(param) for key, param in _PARAMS.items()}
        # The daemon says "never" with 0 or -1.
        never = {
            key: None for key in ("fail_after_s", "remove_after_s") if settings[key] in (0, -1)
        }
        return settings | never | {"addresses": _saved_paths(params)}

    def identity(self, params: dict[str, Any]) -> object:
        return params["subnqn"]

    def differences(self, wanted: Settings, found: Settings) -> list[str]:
        if set(wanted["addresses"]) == set(found["addresses"]):
            wanted = wanted | {"addresses": None}
        return super().differences(wanted, found)

    def location(self, settings: Settings) -> str | None:
        """Another target may have the same NQN, and other data."""
        return f"{settings['nqn']} at {', '.join(sorted(settings['addresses']))}"

    def can_change(self, keys: list[str]) -> bool:
        return keys == ["addresses"]

    def change(self, client: Client, name: str, settings: Settings) -> None:
        """The new paths come first, and the daemon refuses one that leads to other namespaces."""
        (paths,) = (
            _saved_paths(call["params"])
            for call in client.framework_get_config("bdev")
            if call["method"] == self.create_method and call["params"]["name"] == name
        )
        common = {"name": name, "trtype": "TCP", "subnqn": settings["nqn"]}
        for path in [path for path in settings["addresses"] if path not in paths]:
            client.call(self.create_method, **common, **_path_params(path))
        for path in [path for path in paths if path not in settings["addresses"]]:
            client.call(self.delete_method, **common, **_path_params(path))


backend = NvmeTcp()
