"""The steps of a migration, from the first check to the last clean-up."""

import os
import posixpath
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from ringway.client import Client
from ringway.errors import RefusedError, RingwayError
from ringway.migration import MigrationError, disks, lock_name
from ringway.migration.disks import Cargo, Volume
from ringway.migration.link import Peer, Tunnel
from ringway.migration.resolve import Resolution
from ringway.migration.vm import Vm
from ringway.units import format_size

POLL_S = 0.02
RETRY_S = 0.5
PROGRESS_S = 5


@dataclass
class Migration:
    """`wait_s` is for how many seconds a daemon or a link that is away is waited for."""

    vm: Vm
    here: Client
    peer: Peer
    cancelled: threading.Event
    say: Callable[[str], None]
    store: str | None = None
    rate: int | None = None
    wait_s: float = 0

    def __post_init__(self) -> None:
        self._jobs: dict[int, int] = {}

    def _alone(self) -> socket.socket:
        """A second run would take the first one's volumes for leftovers."""
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0{lock_name(self.vm.tag)}")
        except OSError as error:
            lock.close()
            raise MigrationError(
                f"another `ringway migrate` is at work on {self.vm.name}"
            ) from error
        return lock

    def resolve(self) -> bool | None:
        """Finish or undo an earlier migration. Return whether the VM had left, if that is known."""
        with self._alone():
            return self._resolve(Resolution(self.vm, self.here, self.peer))

    def migrate(self) -> None:
        with self._alone(), ExitStack() as tunnels:
            earlier = Resolution(self.vm, self.here, self.peer)
            earlier.run()
            if earlier.has_left:
                return
            vm_disks = self.vm.disks_among(list(self.here.vhost_get_controllers()))
            cargo = Cargo(vm_disks, self.here, self.peer.client, self.store)
            uuids = (each.facts["uuid"] for each in cargo.volumes)
            resolution = Resolution(self.vm, self.here, self.peer, uuids)
            resolution.has_left, cause = False, "the VM did not arrive"
            try:
                self._copy(cargo, tunnels)
                self._prepare(cargo)
                there = {each["ctrlr"]: each for each in self.peer.client.vhost_get_controllers()}
                self.say("Moving the VM.")
                resolution.has_left = None
                self.vm.migrate(
                    {disk["socket"]: there[disk["ctrlr"]]["socket"] for disk in vm_disks},
                    lambda: self._check_with_luns(cargo),
                )
                resolution.has_left = True
            except RingwayError as error:
                cause = self.peer.named(error.explained())
                self.say(f"Stopping: {cause}")
                if resolution.has_left is None:
                    resolution.stop_vm()
            finally:
                has_left = self._resolve(resolution)
            if not has_left:
                raise MigrationError(f"{cause}. The VM stays here, with all its data")

    def _resolve(self, resolution: Resolution) -> bool | None:
        deadline, told = time.monotonic() + self.wait_s, None
        while True:
            try:
                resolution.run()
                return resolution.has_left
            except RefusedError:
                raise
            except RingwayError as error:
                cause = self.peer.named(error.explained())
                if time.monotonic() > deadline:
                    raise MigrationError(f"{cause}.\n{self._outlook(resolution)}") from error
                if cause != told:
                    self.say(f"Waiting to resolve: {cause}")
                told = cause
            time.sleep(RETRY_S)

    def _outlook(self, resolution: Resolution) -> str:
        place = {True: f"on {self.peer.host}", False: "here", None: "on one of the hosts"}
        return (
            f"The VM is {place[resolution.has_left]}, and no data is lost"
            f"{', but its I/O may be waiting' * resolution.holds_io}. Run this command again with "
            "--resolve when both hosts answer"
        )

    def _check(self) -> None:
        if self.cancelled.is_set():
            raise MigrationError("it was cancelled")
        for job_id, started in self._jobs.items():
            (job,) = self.here.job_get_jobs(job_id)
            if job["started_ms"] != started:
                raise MigrationError("the daemon has restarted")
            if job["state"] != "running":
                failure = job.get("error")
                cause = failure["message"] if failure else "it was cancelled"
                raise MigrationError(f"the copy of {job['objects'][0]} has ended: {cause}")

    def _check_with_luns(self, cargo: Cargo) -> None:
        """QEMU takes no new disk while it migrates, but a controller still takes a LUN."""
        self._check()
        cargo.check_luns_unchanged()

    def _check_disks(self, cargo: Cargo) -> None:
        cargo.check_unchanged(self.vm.disks_among(list(self.here.vhost_get_controllers())))

    def _copy(self, cargo: Cargo, tunnels: ExitStack) -> None:
        # Beside the RPC sockets, since a service may have a /tmp of its own.
        folder = Path(self.here.path).absolute().parent
        far_folder = posixpath.dirname(self.peer.rpc_socket)
        sockets = {
            folder / f"send-{each.id[:8]}": f"{far_folder}/receive-{each.id[:8]}"
            for each in cargo.volumes
        }
        tunnels.enter_context(closing(Tunnel(self.peer.ssh, self.peer.host, sockets)))
        for volume, (near, far) in zip(cargo.volumes, sockets.items(), strict=True):
            self._start_copy(volume, near, far, len(sockets))
        ids, next_report = {each.id for each in cargo.volumes}, time.monotonic() + PROGRESS_S
        while ids - {each["id"] for each in self.here.bdev_lvol_get_transits() if each["in_step"]}:
            self._check()
            if time.monotonic() > next_report:
                jobs = [job for job in self.here.job_get_jobs() if job["id"] in self._jobs]
                done, total = (
                    sum(j["done_bytes"] for j in jobs),
                    sum(j["total_bytes"] for j in jobs),
                )
                self.say(f"Copied {format_size(done)} of {format_size(total)}.")
                next_report += PROGRESS_S
            time.sleep(POLL_S)

    def _start_copy(self, volume: Volume, near: Path, far: str, count: int) -> None:
        self.say(f"Copying {volume.here} to {volume.there} on {self.peer.host}.")
        store, _, name = volume.there.partition("/")
        move = {"id": volume.id, "vm": self.vm.tag}
        with suppress(PermissionError):  # the daemon then says that it cannot connect
            os.chown(near, self.here.peer().uid, -1, follow_symlinks=False)
        self.peer.client.call(
            "bdev_lvol_receive",
            lvs_name=store,
            lvol_name=name,
            lvol_uuid=volume.facts["uuid"],
            size=volume.facts["size"],
            block_size=volume.facts["block_size"],
            created=volume.facts["created"],
            clear_method=volume.facts["clear_method"],
            thin_provision=volume.facts["is_thin_provisioned"],
            labels=volume.facts["labels"] or None,
            encryption=volume.facts["encryption"],
            socket=far,
            **move,
        )
        job = self.here.call(
            "bdev_lvol_send",
            name=volume.here,
            uri=f"nbd+unix:///?socket={quote(os.fsencode(near))}",
            bytes_per_sec=-(-(self.rate or 0) // count),
            **move,
        )
        self._jobs[job["id"]] = job["started_ms"]

    def _prepare(self, cargo: Cargo) -> None:
        there = self.peer.client
        self._check_disks(cargo)
        for volume in cargo.volumes:
            there.call("bdev_lvol_advance", name=volume.there, id=volume.id, state="arrived")
        for method, params in cargo.calls():
            there.call(method, **params)
        self._check()
        names = {disk["ctrlr"] for disk in cargo.carried if not disk["migratable"]}
        local = [disk for disk in self.here.vhost_get_controllers() if disk["ctrlr"] in names]
        # The VM may have been paused during the copy.
        if obstacle := next(filter(None, map(disks.reconnection_obstacle, local)), None):
            raise MigrationError(obstacle)
        disks.offer_migration(self.here, list(local), True)
        self._check()
        self._check_disks(cargo)
        for volume in cargo.volumes:
            self.here.call("bdev_lvol_advance", name=volume.here, id=volume.id, state="leaving")
