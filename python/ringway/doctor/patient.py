"""The host that is examined, and what a check says of it."""

import pwd
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ringway import inventory
from ringway.client import Client
from ringway.connection import Peer
from ringway.desired.host import Host
from ringway.errors import RingwayError, if_offered
from ringway.results import BdevHealth, Job, NvmeController

Level = Literal["ok", "note", "warning", "failure"]


class Finding(NamedTuple):
    """A "note" is something that could not be checked."""

    level: Level
    text: str
    advice: str | None = None


class Patient:
    """`host` is None if the daemon does not answer. `root` has /proc, /sys and /etc under it."""

    def __init__(
        self,
        client: Client,
        qemu: str | None = None,
        qemu_user: pwd.struct_passwd | None = None,
        root: Path = Path("/"),
    ) -> None:
        self.rpc_socket, self.qemu, self.qemu_user, self.root = client.path, qemu, qemu_user, root
        self.host: Host | None = None
        self.peer: Peer | None = None
        self.drives: list[NvmeController] = []
        self.health: dict[str, BdevHealth] = {}
        self.state: dict[str, Any] | None = None
        self.calls: list[dict[str, Any]] = []
        self.jobs: list[Job] = []
        self.version = self.failure = ""
        #: `rpc_socket` is the read-only one.
        self.only_watches = False
        try:
            self.version = client.spdk_get_version().get("ringway_version", "")
            if not self.version:
                raise RingwayError(f"{client.path} is not ringwayd's; is SPDK running there?")
            self.only_watches = "spdk_kill_instance" not in client.rpc_get_methods()
            self.peer = client.peer()
            # Those on TCP lock no memory, and their troubles show in their bdevs' health.
            self.drives = [
                drive
                for drive in client.bdev_nvme_get_controllers()
                if drive["ctrlrs"][0]["trid"]["trtype"] == "PCIe"
            ]
            host = Host(client)
            self.health = host.health()
            # Here, since no check may wait for the daemon.
            _ = host.unopened, host.transits
            self.state = if_offered(client.state_get_status)
            self.calls = if_offered(client.state_get_calls) or []
            self.jobs = if_offered(client.job_get_jobs) or []
            self.host = host
        except RingwayError as error:
            self.failure = str(error)
        self.disks = inventory.disks(self.host) if self.host else []
        self.sockets = [Path(disk["socket"]) for disk in self.disks if self._listens(disk)]

    @staticmethod
    def _listens(disk: inventory.Row) -> bool:
        return bool(disk["socket"]) and disk["state"] != "stopped" and not disk["connect_to"]

    def read(self, path: str | Path) -> str | None:
        """A file of the host, or None if it is absent or closed to this user."""
        try:
            return (self.root / path).read_text(errors="replace").strip()
        except OSError:
            return None

    def read_own(self, name: str) -> str | None:
        """A file in the daemon's folder of /proc."""
        return self.read(f"proc/{self.peer.pid}/{name}") if self.peer else None
