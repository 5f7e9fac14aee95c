"""Starts ringwayd on a file, boots a QEMU guest on it, and verifies I/O there with fio."""

import argparse
import contextlib
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ringway import Client, RpcError, TransportError

from . import host
from .accelerator import accelerator
from .errors import GuestError
from .fio import Fio
from .guest import Guest
from .kernel import guest_kernel
from .machine import Disk, Machine, Memory

_DISK_MIB = 64
_DAEMON_TIMEOUT_S = 30


def _say(text: str = "") -> None:
    print(text, flush=True)


@contextlib.contextmanager
def _daemon(program: Path, folder: Path) -> Iterator[Client]:
    if not program.exists():
        raise GuestError(f"{program} is missing; run make")
    rpc_socket, log = folder / "rpc.sock", folder / "ringwayd.log"
    with contextlib.ExitStack() as stack:
        process = subprocess.Popen(
            [program, "-S", folder, "-r", rpc_socket],
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(log.open("wb")),
            stderr=subprocess.STDOUT,
        )
        stack.callback(_stop, process)
        client = stack.enter_context(contextlib.closing(Client(rpc_socket)))
        deadline = time.monotonic() + _DAEMON_TIMEOUT_S
        while not _answers(client):
            if process.poll() is not None or time.monotonic() > deadline:
                raise GuestError(f"ringwayd did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield client
        if (status := _stop(process)) != 0:
            raise GuestError(f"ringwayd exited with status {status}:\n{log.read_text()}")


def _answers(client: Client) -> bool:
    try:
        client.call("rpc_get_methods")
    except TransportError:
        return False
    return True


def _stop(process: subprocess.Popen[bytes]) -> int:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_DAEMON_TIMEOUT_S)
    process.kill()
    return process.wait()


def _export(client: Client, image: Path) -> None:
    with image.open("wb") as file:
        file.truncate(_DISK_MIB << 20)
    try:
        client.call("bdev_uring_create", name="demo", filename=str(image))
    except RpcError as error:
        _say(f"Using libaio, because io_uring failed: {error}")
        client.call("bdev_aio_create", name="demo", filename=str(image))
    client.call("vhost_create_blk_controller", ctrlr="vm0", dev_name="demo")


def _verify(client: Client, disk: Disk) -> None:
    _say("Preparing the guest's kernel (the first run downloads it)")
    version = guest_kernel().modules.name
    how = "with KVM" if accelerator() == "kvm" else "on an emulated CPU, as KVM is not usable here"
    _say(f"Booting Linux {version} {how}")
    with Guest(Machine(disks=[disk])) as guest:
        device = guest.device(disk)
        _say(f"Running fio on the guest's {device}: random writes, read back and checked")
        totals = Fio(guest, device, size_mib=_DISK_MIB, bsrange="4k-64k").wait()
    (served,) = client.call("bdev_get_iostat", name="demo")["bdevs"]
    _say()
    _say(f"  fio wrote        {totals.written_bytes >> 20} MiB in {totals.writes} requests")
    _say(f"  fio verified     {totals.verified_bytes >> 20} MiB, with no errors")
    _say(f"  ringwayd served  {served['num_write_ops']} writes and {served['num_read_ops']} reads")


def _explain_attaching() -> None:
    memory = Memory(size_mib=4096)
    disk = Disk(Path("SOCKET_DIR/CONTROLLER"), queues=2)
    words = ["-m", f"{memory.size_mib}M", *memory.arguments("ram")]
    words += ["-machine", "memory-backend=ram", *disk.arguments("disk0")]
    lines = [shlex.join(words[index : index + 2]) for index in range(0, len(words), 2)]
    _say("\nTo attach a VM of your own, share its memory and name the controller's socket:\n")
    _say("  " + " \\\n    ".join([f"{host.QEMU} ...", *lines]))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m ringway_vm.demo", description=__doc__)
    parser.add_argument(
        "--daemon", type=Path, default=host.BUILD / "ringwayd", help="default: %(default)s"
    )
    program = parser.parse_args().daemon.absolute()
    # Unwind, so that the daemon, the guest and the files go too.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        with tempfile.TemporaryDirectory(prefix="ringway-") as name:
            folder = Path(name)
            _say(f"Starting ringwayd on a file of {_DISK_MIB} MiB in {folder}")
            with _daemon(program, folder) as client:
                _export(client, folder / "disk.img")
                _verify(client, Disk(folder / "vm0", queues=2))
    except (GuestError, RpcError, TransportError, OSError) as error:
        print(f"The demo failed: {error}", file=sys.stderr)
        return 1
    _explain_attaching()
    return 0


if __name__ == "__main__":
    sys.exit(main())
