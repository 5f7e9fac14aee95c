"""Load from fio in real guests. Each runs a server, and one client starts them together."""

import os
import re
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ringway.bench import fio, host
from ringway.bench.errors import BenchmarkError
from ringway.bench.processes import DEADLINE_SECONDS, output, uninterrupted
from ringway.bench.stats import Sample, combine
from ringway.bench.target import Target
from ringway.bench.work import Layout, Workload
from ringway_vm import Disk, Guest, GuestError, Machine, Memory, ScsiController
from ringway_vm.accelerator import accelerator as find_accelerator
from ringway_vm.guest import BOOT_TIMEOUT_S
from ringway_vm.kernel import guest_kernel

MEMORY_MIB = 512
QUEUE_SIZE = 512
FIO_PORT = 8765
# The guest reaches nothing, and only this host reaches it. It has none of the host's files.
_NETWORK = (
    *("-netdev", f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:0-10.0.2.15:{FIO_PORT}"),
    *("-device", "virtio-net-pci,netdev=net,romfile="),
)
_START_SERVER = f"""
ip addr add 10.0.2.15/24 dev eth0
ip link set eth0 up
fio --server=,{FIO_PORT} >/tmp/fio.log 2>&1 &
until [ -b {{device}} ] && grep -q ':{FIO_PORT:04X} 0*:0000 0A' /proc/net/tcp; do
    kill -0 $! || {{{{ cat /tmp/fio.log; exit 1; }}}}
    sleep 0.1
done
"""


def accelerator() -> str:
    """Returns "kvm" or "tcg", or raises CannotRunError if no guest can be booted."""
    for program in ("qemu-system-x86_64", "fio", "busybox"):
        host.need(program)
    with _guest_errors():
        # The first use unpacks it, which Ctrl-C must be able to cut short.
        guest_kernel()
        return find_accelerator()


@contextmanager
def _guest_errors() -> Iterator[None]:
    try:
        yield
    except GuestError as error:
        raise BenchmarkError(str(error)) from error


class Guests:
    """One guest with one CPU for each VM of a layout. They are stopped between their turns."""

    def __init__(self, target: Target, layout: Layout, cpus: Sequence[int]) -> None:
        self._target, self._layout, self._cpus = target, layout, cpus
        self._device = "/dev/sda" if layout.scsi or target.name == "vhost-scsi" else "/dev/vda"
        self._guests: list[Guest] = []
        self._ports: list[int] = []

    def boot(self, resources: ExitStack) -> None:
        host.need_memory(self._layout.vms * MEMORY_MIB)
        with _guest_errors():
            # As many at a time as there are CPUs for them.
            for first in range(0, self._layout.vms, len(self._cpus)):
                vms = range(first, min(first + len(self._cpus), self._layout.vms))
                self._guests += [self._launch(vm, resources) for vm in vms]
                for vm in vms:
                    self._start_server(vm)

    def send_signal(self, number: signal.Signals) -> None:
        for guest in self._guests:
            guest.process.send_signal(number)

    def run(self, workload: Workload, seconds: float, warmup: float) -> Sample:
        command = [str(host.need("fio")), *fio.OUTPUT_FLAGS]
        for vm, port in enumerate(self._ports):
            lines = [f"[vm{vm}]", f"filename={self._device}"]
            lines += fio.job_options(workload, "libaio", seconds, warmup)
            if extent := self._target.guest_extent(self._layout, vm):
                lines += [f"offset={extent[0]}", f"size={extent[1]}"]
            (job := self._target.folder / f"vm{vm}.fio").write_text("\n".join(lines) + "\n")
            command += [f"--client=127.0.0.1,{port}", str(job)]
        text = output(command, seconds + warmup + 2 * DEADLINE_SECONDS)
        return combine(fio.samples(text, len(self._ports)))

    def _launch(self, vm: int, resources: ExitStack) -> Guest:
        layout, target = self._layout, self._target
        disks, arguments = [], list(_NETWORK)
        if target.needs_guests:
            arguments += target.guest_arguments(layout, vm)
        else:
            kind = ScsiController if layout.scsi else Disk
            socket = target.sockets(layout.vms)[vm]
            disks = [kind(socket, queue_size=QUEUE_SIZE, packed=layout.packed, reconnect=False)]
        machine = Machine(
            disks=disks,
            cpus=1,
            memory=[Memory(MEMORY_MIB)],
            modules=["virtio_net", *["virtio_scsi", "sd_mod"] * (self._device == "/dev/sda")],
            qemu_arguments=arguments,
            host_root=False,
            programs=["fio"],
        )
        with uninterrupted():
            return resources.enter_context(Guest(machine, wait=False))

    def _start_server(self, vm: int) -> None:
        guest = self._guests[vm]
        guest.agent.wait_ready(BOOT_TIMEOUT_S)
        guest.run(_START_SERVER.format(device=self._device))
        table = guest.qmp.call("human-monitor-command", **{"command-line": "info usernet"})
        if not (forward := re.search(r"HOST_FORWARD\] +\d+ +127\.0\.0\.1 +(\d+)", str(table))):
            raise BenchmarkError(f"QEMU forwards no port to fio: {table}")
        self._ports.append(int(forward[1]))
        self._pin(guest, vm)

    def _pin(self, guest: "Guest", vm: int) -> None:
        """A peer's threads in QEMU go where the other targets' reactors are."""
        serving = {thread["thread-id"] for thread in guest.qmp.call("query-iothreads")}
        pid = guest.process.pid
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(ProcessLookupError, FileNotFoundError):
                if (task / "comm").read_text().startswith("vhost-"):
                    serving.add(int(task.name))
                os.sched_setaffinity(int(task.name), self._cpus)
        # Before Linux 6.4, a vhost worker is a process of its own.
        for task in Path("/proc").glob("[0-9]*") if self._target.name == "vhost-scsi" else ():
            with suppress(OSError):
                if (task / "comm").read_text() == f"vhost-{pid}\n":
                    serving.add(int(task.name))
        for thread in serving:
            os.sched_setaffinity(thread, [self._target.cpus[vm % len(self._target.cpus)]])
