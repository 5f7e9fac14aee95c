"""Which of a VM's disks are carried along, and how they are made on the other host."""

import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ringway.client import Client
from ringway.errors import RefusedError, RpcError
from ringway.front_ends import FrontEnd
from ringway.migration import MigrationError
from ringway.migration.vm import Controller
from ringway.units import format_size

RECONNECT_S = 30
DELETE_S = 10
POLL_S = 0.02
SERVING_CALLS = ("vhost_create_blk_controller", "vhost_scsi_controller_add_target")


def bdevs_of(controller: Controller) -> list[str]:
    specific = controller["backend_specific"]
    if "block" in specific:
        return [specific["block"]["bdev"]]
    return [lun["bdev_name"] for target in specific["scsi"] for lun in target["luns"]]


def serving(client: Client, bdevs: Iterable[str]) -> list[Controller]:
    wanted = set(bdevs)
    return [each for each in client.vhost_get_controllers() if wanted.intersection(bdevs_of(each))]


def is_running(controller: Controller) -> bool:
    return any(session["started"] for session in controller["sessions"])


def delete(client: Client, controller: Controller) -> None:
    """Under a VM too. Its requests that are held take a moment to be cut off."""
    deadline = time.monotonic() + DELETE_S
    while True:
        try:
            client.call("vhost_delete_controller", ctrlr=controller["ctrlr"], force=True)
            return
        except RpcError as error:
            if error.reason != "vm_connected" or time.monotonic() > deadline:
                raise
        time.sleep(POLL_S)


def offer_migration(client: Client, controllers: list[Controller], offered: bool) -> None:
    """QEMU asks only as it connects, so the daemon hangs up. This waits until it is back."""
    for each in controllers:
        client.call("vhost_controller_offer_migration", ctrlr=each["ctrlr"], offered=offered)
    deadline = time.monotonic() + RECONNECT_S
    for before in controllers:
        # These stay in the list until the daemon has stopped their queues.
        hung_up = {session["vid"] for session in before["sessions"]}
        while hung_up:
            (now,) = client.vhost_get_controllers(before["ctrlr"])
            if any(
                session["negotiated"] and session["started"] >= is_running(before)
                for session in now["sessions"]
                if session["vid"] not in hung_up
            ):
                break
            if time.monotonic() > deadline:
                raise MigrationError(f"the VM has not come back to disk '{before['ctrlr']}'")
            time.sleep(POLL_S)


def reconnection_obstacle(controller: Controller) -> str | None:
    if "scsi" in controller["backend_specific"]:
        return "it is a SCSI controller"
    for session in controller["sessions"]:
        try:
            front_end = FrontEnd(session["pid"])
        except OSError as error:
            return f"its VM's process cannot be looked into ({error.strerror})"
        if obstacle := front_end.obstacle(controller["socket"], scsi=False):
            return obstacle
        if front_end.overlooks_restarts and not session["started"]:
            return f"{front_end} cannot reconnect a disk that is stopped, as in a paused VM"
    return None


@dataclass(frozen=True)
class Volume:
    """`here` and `there` are its names, and `facts` is from bdev_lvol_get_lvols."""

    here: str
    there: str
    facts: dict[str, Any]
    id: str = field(default_factory=lambda: str(uuid.uuid4()))


class Cargo:
    """What goes along with a VM. Making it changes nothing, and raises RefusedError for a misfit.

    `carried` has the disks with volumes.
    """

    def __init__(
        self, disks: list[Controller], here: Client, there: Client, store: str | None
    ) -> None:
        writable: dict[str, Any] = {
            each["uuid"]: each for each in here.bdev_lvol_get_lvols() if not each["is_read_only"]
        }
        self.carried = [disk for disk in disks if writable.keys() & bdevs_of(disk)]
        self.volumes = [
            Volume(facts["alias"], f"{store or facts['lvs']['name']}/{facts['name']}", facts)
            for name, facts in writable.items()
            if any(name in bdevs_of(disk) for disk in disks)
        ]
        self._here, self._disks = here, disks
        self._bdevs_there = {bdev["name"] for bdev in there.bdev_get_bdevs()}
        self._disks_there = {each["ctrlr"] for each in there.vhost_get_controllers()}
        problems = [problem for disk in disks for problem in self._check_disk(disk, here)]
        problems += [
            f"volume {each.here} still reads from bdev '{source['name']}'; inflate it first, or "
            "flatten it until it has no parent"
            for each in self.volumes
            if (source := each.facts["source"])
        ]
        if problems := [*problems, *self._check_room(there)]:
            raise RefusedError(*problems, "Nothing was changed.")

    def check_unchanged(self, disks: list[Controller]) -> None:
        """A volume that the VM has been given during the copy would be left behind."""
        before, now = ({d["ctrlr"]: bdevs_of(d) for d in each} for each in (self._disks, disks))
        if changed := [name for name in before | now if before.get(name) != now.get(name)]:
            raise MigrationError(f"disk '{changed[0]}' has come, gone or changed meanwhile")

    def check_luns_unchanged(self) -> None:
        """The same for the disks that it had, without asking the VM."""
        names = {disk["ctrlr"] for disk in self._disks}
        self.check_unchanged([d for d in self._here.vhost_get_controllers() if d["ctrlr"] in names])

    def calls(self) -> Iterable[tuple[str, dict[str, Any]]]:
        """The calls that make the disks and their limits, as those are now."""
        subjects = {("name", volume.facts["uuid"]) for volume in self.volumes}
        subjects |= {("ctrlr", disk["ctrlr"]) for disk in self.carried}
        for subsystem in ("bdev", "vhost_blk", "vhost_scsi"):
            for call in self._here.framework_get_config(subsystem):
                params = dict(call.get("params", {}))
                if any((key, params.get(key)) in subjects for key in ("name", "ctrlr")):
                    # Cores are each host's own.
                    params.pop("cpumask", None)
                    if call["method"] in SERVING_CALLS:
                        params["keep_serial"] = True
                    if call["method"] == "vhost_scsi_controller_add_target":
                        # The other host's default may be SPDK's.
                        params.setdefault("identity", "ringway")
                    yield call["method"], params

    def _check_disk(self, disk: Controller, here: Client) -> Iterable[str]:
        name, moving = f"disk '{disk['ctrlr']}'", {each.facts["uuid"] for each in self.volumes}
        if disk not in self.carried:
            if not disk["migratable"]:
                yield f"{name} is neither a writable volume nor on storage that both hosts reach"
            elif disk["ctrlr"] not in self._disks_there:
                yield f"{name} is not on a volume, so the other host must serve it already"
            return
        if disk["ctrlr"] in self._disks_there:
            yield f"the other host has a {name} already"
        if len(disk["sessions"]) != 1 or serving(here, moving & {*bdevs_of(disk)})[1:]:
            yield f"{name} must be connected to this VM, and its volumes to no other"
        for bdev in set(bdevs_of(disk)) - moving - self._bdevs_there:
            yield f"{name} has the bdev '{bdev}', which the other host lacks"
        if not disk["migratable"] and (obstacle := reconnection_obstacle(disk)):
            yield f"{name} can migrate only if it is created as migratable: {obstacle}"

    def _check_room(self, there: Client) -> Iterable[str]:
        free = {
            s["name"]: s["free_clusters"] * s["cluster_size"]
            for s in there.bdev_lvol_get_lvstores()
        }
        taken = {each["alias"] for each in there.bdev_lvol_get_lvols()}
        for volume in self.volumes:
            store = volume.there.partition("/")[0]
            if store not in free:
                yield f"the other host has no store '{store}'; --store names another"
            elif volume.there in taken:
                yield f"the other host has a volume {volume.there} already"
            elif not volume.facts["is_thin_provisioned"]:
                free[store] -= volume.facts["size"]
                if free[store] < 0:
                    size = format_size(volume.facts["size"])
                    yield f"the other host's store '{store}' has no room for {volume.here} ({size})"
            taken.add(volume.there)
        groups = {group["name"] for group in there.bdev_get_qos_groups()}
        for method, params in self.calls():
            if method == "bdev_set_qos_limit" and params.get("group", "") not in {"", *groups}:
                yield f"the other host has no group of limits '{params['group']}'"
