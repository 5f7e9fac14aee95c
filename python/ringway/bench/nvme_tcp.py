"""NVMe/TCP targets to measure on, and the kernel's connection to one."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from ringway import fabrics
from ringway.bench.daemons import Spdk
from ringway.bench.errors import BenchmarkError, CannotRunError
from ringway.bench.target import NULL_DISK_BYTES
from ringway.bench.work import NULL, Storage
from ringway.errors import RefusedError

SCHEME = "tcp://"
DEFAULT_PORT = 4420


def parse(name: str) -> fabrics.Target:
    try:
        parts = urlsplit(name)
        if nqn := parts.path[1:]:
            address = str(ip_address(parts.hostname or ""))
            return fabrics.Target("tcp", address, parts.port or DEFAULT_PORT, nqn)
    except ValueError:
        pass
    raise BenchmarkError(f"{name}: write an NVMe/TCP subsystem as tcp://IP_ADDRESS:PORT/NQN")


def storage(name: str, writable: bool, size_bytes: int = 0) -> Storage:
    """It counts as real, since a contender that waits for its turn sends no keep-alive."""
    path = parse(name)
    trid = {"trtype": "TCP", "traddr": path.address, "trsvcid": str(path.port), "subnqn": path.nqn}
    trid["adrfam"] = f"IPv{ip_address(path.address).version}"
    return Storage("tcp", name, writable, real=True, size_bytes=size_bytes, trid=trid)


class SpdkTarget(Spdk):
    """SPDK's nvmf_tgt, on loopback."""

    name = "nvmf_tgt"
    variable = "SPDK_NVMF_TGT"
    program_name = "nvmf_tgt"
    serves_vhost = False

    def export(self, backing: Storage) -> Storage:
        self.start()
        call, size = self.client.call, backing.size_bytes or NULL_DISK_BYTES
        if backing == NULL:
            call("bdev_null_create", name="backing", num_blocks=size // 512, block_size=512)
        else:
            self.open(backing, "backing")
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        nqn = f"nqn.2026-01.invalid.ringway:bench-{os.getpid()}"
        # Any user of this host can connect, so it gets nothing but a null disk or the scratch file.
        exported = storage(f"{SCHEME}127.0.0.1:{port}/{nqn}", backing == NULL, size)
        address = {key: value for key, value in exported.trid.items() if key != "subnqn"}
        call("nvmf_create_transport", trtype="TCP")
        call("nvmf_create_subsystem", nqn=nqn, allow_any_host=True)
        call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": "backing"})
        call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=address)
        return exported


@contextmanager
def through_kernel(remote: Storage, engine: str) -> Iterator[Storage]:
    """The first namespace's block device, to be read. A connection that was there is left."""
    path = parse(remote.name)
    before = set(path.controllers())
    try:
        try:
            if not before:
                path.connect()
            deadline = time.monotonic() + fabrics.NAMESPACE_TIMEOUT_S
            device = fabrics.wait_for_namespace(path.nqn, remote.nsid, deadline).block_device
        except RefusedError as error:
            raise CannotRunError(str(error)) from None
        fabrics.wait_for_udev()
        yield Storage("file", device, False, True, remote.size_bytes, engine)
    finally:
        for folder in set(path.controllers()) - before:
            Path(folder, "delete_controller").write_text("1")
