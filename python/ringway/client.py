"""The client that programs use: the generated wrappers, and the few that convert something."""

import base64
import socket
from collections.abc import Callable, Mapping
from typing import TypeVar

from ringway.errors import RingwayError, RpcError
from ringway.methods import Methods
from ringway.results import CephCluster, Job, Transit, has_ended

_POLL_MS = 200
_Self = TypeVar("_Self", bound="Client")


class Client(Methods):
    """A connection to ringwayd. Methods have their RPC names, and `call` reaches any other."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def job_wait(self, job_id: int, on_progress: Callable[[Job], object] | None = None) -> Job:
        """Return the job once it is done. Raise its error if it fails or is cancelled."""
        (job,) = self.job_get_jobs(job_id)
        started = job["started_ms"]
        while True:
            if on_progress:
                on_progress(job)
            if has_ended(job):
                break
            try:
                (job,) = self.job_get_jobs(job_id, timeout=_POLL_MS)
            except RpcError as error:
                if error.reason != "not_found":
                    raise
                started = -1
            if job["started_ms"] != started:
                raise RingwayError(f"job {job_id} ({job['kind']}) was cut short by a restart")
        if failure := job.get("error"):
            raise RpcError(job["kind"], failure["code"], failure["message"], dict(failure))
        return job

    def bdev_lvol_write(self, name: str, offset: int, data: bytes) -> None:
        """Write up to 4 MiB, in whole blocks, to a volume that is being imported."""
        text = base64.b64encode(data).decode()
        self._invoke("bdev_lvol_write", name=name, offset=offset, data=text)

    def bdev_lvol_read(self, name: str, offset: int, length: int) -> bytes:
        """Read up to 4 MiB, in whole blocks, of a volume that nobody is writing."""
        text = self._invoke("bdev_lvol_read", name=name, offset=offset, length=length)
        return base64.b64decode(text)

    def bdev_lvol_snapshot_group(
        self,
        snapshots: Mapping[str, str],
        *,
        thin_provision: bool = False,
        labels: Mapping[str, str] | None = None,
        exist_ok: bool = False,
    ) -> list[str]:
        """Take snapshots at one instant, given their names by volume, and return their UUIDs."""
        options = {"thin_provision": thin_provision, "labels": labels, "exist_ok": exist_ok}
        wishes = [
            {"lvol_name": volume, "snapshot_name": name} | {k: v for k, v in options.items() if v}
            for volume, name in snapshots.items()
        ]
        return list(self._invoke("bdev_lvol_snapshot_group", snapshots=wishes))

    def bdev_lvol_resolve_transit(
        self, transit: Transit, *, keep: bool, force: bool | None = None
    ) -> None:
        """Make this side the volume, or delete it. The caller vouches for the other side."""
        self._invoke(
            "bdev_lvol_resolve_transit",
            name=transit["alias"],
            id=transit["id"],
            keep=keep,
            force=force,
        )

    def transfer_connect(self, job: int) -> socket.socket:
        """Open an NBD connection. The job fails if the first is closed before transfer_end."""
        return self._hand_over("transfer_connect", job=job)

    def bdev_lvol_start_shallow_copy(
        self, src_lvol_name: str, dst_bdev_name: str, *, bytes_per_sec: int | None = None
    ) -> int:
        """Start a job that writes a snapshot's own clusters onto a bdev, and return its id."""
        names = {"src_lvol_name": src_lvol_name, "dst_bdev_name": dst_bdev_name}
        result = self._invoke("bdev_lvol_start_shallow_copy", bytes_per_sec=bytes_per_sec, **names)
        return int(result["operation_id"])

    def bdev_rbd_get_clusters_info(self) -> list[CephCluster]:
        """Describe the registered clusters, without their keys."""
        result: list[CephCluster] = self._invoke("bdev_rbd_get_clusters_info")
        return result
