"""Brings a VM's volumes to the host where the VM is, from any state that a migration can be in.

Every step follows from what the two daemons have on their drives, so it can be repeated.
"""

import time
from collections.abc import Iterable
from contextlib import suppress

from ringway.client import Client
from ringway.errors import RefusedError, RingwayError
from ringway.migration import InDoubtError, disks
from ringway.migration.link import Peer
from ringway.migration.vm import Controller, Vm
from ringway.results import Transit

RESUME_S = 5


def _owned(client: Client) -> set[str]:
    """The UUIDs of a host's ordinary volumes."""
    # Before and after, since a store may open or close between two calls.
    unresolved = client.bdev_lvol_get_transits()
    volumes = {each["uuid"] for each in client.bdev_lvol_get_lvols()}
    return volumes - {each["uuid"] for each in (*unresolved, *client.bdev_lvol_get_transits())}


class Resolution:
    """`has_left` is None until run() has decided, and stays so if nothing was in transit here."""

    def __init__(self, vm: Vm, here: Client, peer: Peer, volumes: Iterable[str] = ()) -> None:
        """`volumes` are the UUIDs of those that were to go, if this process began the migration."""
        self._vm, self._here, self._peer, self._volumes = vm, here, peer, set(volumes)
        self._is_witness = bool(self._volumes)
        self.has_left: bool | None = None
        #: Whether the guest's I/O may still be held.
        self.holds_io = True

    def _transits(self, client: Client) -> list[Transit]:
        return [each for each in client.bdev_lvol_get_transits() if each["vm"] == self._vm.tag]

    def stop_vm(self) -> None:
        """End the VM's migration at once, even while a daemon is away."""
        with suppress(RingwayError):
            self.has_left = self._vm.has_left(self._disks_there)

    def _check_copies(self) -> None:
        """Raises unless the other host still waits to hear about each volume that is leaving."""
        leaving = [each for each in self._transits(self._here) if each["state"] == "leaving"]
        if not leaving:
            return
        there, host = self._peer.client, self._peer.host
        copies, owned = {each["id"] for each in self._transits(there)}, _owned(there)
        if stale := [each["alias"] for each in leaving if each["uuid"] in owned]:
            raise RefusedError(
                *(f"{alias} is out of date: {host} has kept its copy" for alias in stale),
                "Nothing was changed. Stop the VM if it runs here, and delete each with `ringway "
                "volume resolve STORE/VOLUME --discard`.",
            )
        if lost := [each["alias"] for each in leaving if each["id"] not in copies]:
            raise InDoubtError(
                f"{lost[0]} was sent to another host than {host}, or to a store that is not open "
                "there"
            )

    def _disks_there(self) -> list[Controller]:
        """That the VM is not on a host proves nothing, unless it is the one that it was sent to."""
        self._check_copies()
        return disks.serving(self._peer.client, self._volumes)

    def run(self) -> None:
        """Raises if a step cannot be taken now. A witness decides without the other host."""
        self._decide()
        there = self._peer.client
        self._accept(self._here, there)
        self._accept(there, self._here)
        self.holds_io = False
        if self.has_left:
            self._vm.clean_up()
        elif forgotten := {each["uuid"] for each in self._transits(there)} - self._volumes:
            # Their jobs have ended here while no command was at work.
            self._volumes |= forgotten
            self._withdraw_offers()
        self._discard(self._here, there)
        self._discard(there, self._here)
        if left := [*self._transits(self._here), *self._transits(there)]:
            self.holds_io = True
            raise InDoubtError(
                f"{left[0]['alias']} is {left[0]['state'].replace('_', ' ')}, and its other side "
                "is not open, or is to be resolved on the host that the VM came from"
            )

    def _decide(self) -> None:
        ours = [t for t in self._transits(self._here) if t["state"] not in ("arriving", "arrived")]
        states = {each["state"] for each in ours}
        self._volumes |= {each["uuid"] for each in ours}
        if "handed_over" in states:
            self.has_left = True
        elif states and self.has_left is None:
            has_left = states == {"leaving"} and self._vm.has_left(self._disks_there)
            # A VM that runs here may have been started anew, after the other host took over.
            if not has_left and not self._is_witness:
                self._check_copies()
            self.has_left = has_left
        for each in ours:
            if not self.has_left:
                self._here.bdev_lvol_resolve_transit(each, keep=True)
            elif each["state"] == "leaving":
                self._here.call(
                    "bdev_lvol_advance", name=each["alias"], id=each["id"], state="handed_over"
                )
        if not self.has_left:
            self.holds_io = False
            self._withdraw_offers()

    def _withdraw_offers(self) -> None:
        """So that QEMU refuses to migrate without the volumes. A restart of the daemon does too."""
        deadline = time.monotonic() + RESUME_S
        with suppress(RingwayError):
            while offering := [
                disk
                for disk in disks.serving(self._here, self._volumes)
                if disk["migratable"]
                and disk["backend_specific"].get("block", {}).get("migratable") is False
            ]:
                ready = [disk for disk in offering if not disks.reconnection_obstacle(disk)]
                disks.offer_migration(self._here, ready, False)
                if time.monotonic() > deadline:
                    return
                time.sleep(disks.POLL_S)

    def _accept(self, giver: Client, taker: Client) -> None:
        given = {each["id"] for each in self._transits(giver) if each["state"] == "handed_over"}
        for each in self._transits(taker):
            if each["state"] == "arrived" and each["id"] in given:
                taker.bdev_lvol_resolve_transit(each, keep=True)

    def _discard(self, owner: Client, other: Client) -> None:
        """A copy goes only when the other host is seen to have the volume itself."""
        owned = _owned(owner)
        copies = [
            each
            for each in self._transits(other)
            if each["uuid"] in owned and each["state"] not in ("sending", "leaving")
        ]
        for disk in disks.serving(other, (each["uuid"] for each in copies)):
            disks.delete(other, disk)
        for each in copies:
            other.bdev_lvol_resolve_transit(each, keep=False)
