"""A running QEMU guest."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

from . import host
from .accelerator import accelerator_arguments
from .agent import DEFAULT_TIMEOUT_S, Agent, Job, Result
from .bootdisk import uefi_arguments
from .channel import Channel
from .errors import GuestError
from .initramfs import build_initramfs
from .kernel import guest_kernel
from .machine import Disk, Machine, ScsiController, quote
from .qmp import Qmp

BOOT_TIMEOUT_S = 240


class Guest:
    """Boots when it is made, and ends at close() or with its `with` block. For one thread.

    Commands run as root in a shell with `-e -o pipefail`. They see the host's files, under a layer
    of RAM that takes all writes, and may see a file as it was when first read. The folder `shared`
    is /shared in the guest, writable and current on both sides.
    """

    def __init__(self, machine: Machine, *, wait: bool = True) -> None:
        """Without `wait` it returns once QEMU runs, as the target of a migration must."""
        self.machine = machine
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="guest-")))
            self.shared = self._folder / "shared"
            self.shared.mkdir()
            (self._folder / "console").touch()
            agent = stack.enter_context(contextlib.closing(Channel(self._check_health)))
            monitor = stack.enter_context(contextlib.closing(Channel(self._check_health)))
            self.agent = Agent(agent, self._describe)
            self.qmp = Qmp(monitor)
            self.process = self._launch(agent, monitor)
            stack.callback(self.process.wait)
            stack.callback(self.process.kill)
            if wait:
                self.agent.wait_ready(BOOT_TIMEOUT_S)
            self._resources = stack.pop_all()

    def __enter__(self) -> "Guest":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Pulls the plug, and removes the shared folder."""
        self._resources.close()

    def run(
        self, command: str, timeout: float = DEFAULT_TIMEOUT_S, *, check: bool = True
    ) -> Result:
        """Runs a command to its end. See Job.wait."""
        return self.start(command).wait(timeout, check=check)

    def start(self, command: str) -> Job:
        """Starts a command in the background."""
        return self.agent.start(command)

    def reboot(self) -> None:
        """Reboots from within. QEMU and its connections live on; running commands are lost."""
        self.agent.send("reboot")
        self.agent.wait_ready(BOOT_TIMEOUT_S)

    def reset(self) -> None:
        """Like reboot(), but with no warning to the guest, as the reset button does it."""
        self.qmp.call("system_reset")
        self.agent.wait_ready(BOOT_TIMEOUT_S)

    def device(self, disk: Disk) -> str:
        """Returns a disk's path in the guest, such as /dev/vda."""
        function = f"/sys/bus/pci/devices/0000:00:{self.machine.slot(disk):02x}.0"
        name = self.run(f"cd {function}/virtio*/block; echo *").stdout.strip()
        return f"/dev/{name}"

    def scsi_device(self, controller: ScsiController, target: int = 0, lun: int = 0) -> str:
        """Waits until the guest has found a LUN, and returns its path, such as /dev/sda."""
        function = f"/sys/bus/pci/devices/0000:00:{self.machine.slot(controller):02x}.0"
        folder = f"{function}/virtio*/host*/target*/*:0:{target}:{lun}/block/*"
        found = f"cd {folder} 2>/dev/null && [ -b /dev/${{PWD##*/}} ]"
        name = self.run(f"until {found}; do sleep 0.05; done; echo ${{PWD##*/}}").stdout.strip()
        return f"/dev/{name}"

    def kernel_log(self) -> str:
        """Returns all of the kernel's messages since the last boot."""
        return self.run("dmesg").stdout

    def console(self) -> str:
        """Returns the serial console, with the kernel's warnings, even if the guest is dead."""
        return (self._folder / "console").read_text(errors="replace")

    def qemu_log(self) -> str:
        return (self._folder / "qemu.log").read_text(errors="replace")

    def _launch(self, agent: Channel, monitor: Channel) -> subprocess.Popen[bytes]:
        descriptors = (agent.remote.fileno(), monitor.remote.fileno())
        command = [
            str(host.find_program(host.QEMU)),
            *accelerator_arguments(),
            *self.machine.arguments(),
            *self._boot_arguments(),
            *self._sharing_arguments(),
            *("-chardev", f"file,id=console,path={quote(self._folder / 'console')}"),
            *("-serial", "chardev:console"),
            *("-chardev", f"socket,id=agent,fd={descriptors[0]}"),
            *("-device", "virtio-serial-pci,max_ports=2"),
            *("-device", "virtserialport,chardev=agent,name=ringway.agent"),
            *("-chardev", f"socket,id=monitor,fd={descriptors[1]}"),
            *("-mon", "monitor,mode=control"),
        ]
        with (self._folder / "qemu.log").open("wb") as log, agent.remote, monitor.remote:
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=descriptors
            )

    def _boot_arguments(self) -> list[str]:
        arguments = uefi_arguments(self._folder) if self.machine.uefi else []
        if self.machine.boot_disk is None:
            kernel = guest_kernel(self.machine.newer_kernel)
            initramfs = self._folder / "initramfs"
            initramfs.write_bytes(build_initramfs(kernel, self.machine))
            arguments += ["-kernel", str(kernel.vmlinuz if self.machine.uefi else kernel.quickest)]
            arguments += ["-initrd", str(initramfs), "-append", self.machine.kernel_command_line()]
        return arguments

    def _sharing_arguments(self) -> list[str]:
        if not self.machine.host_root:
            return []
        export = "local,security_model=none,multidevs=remap"
        return [
            *("-virtfs", f"{export},mount_tag=root,path=/,readonly=on"),
            *("-virtfs", f"{export},mount_tag=shared,path={quote(self.shared)}"),
        ]

    def _check_health(self) -> None:
        if self.process.poll() is not None:
            raise GuestError(f"QEMU exited with status {self.process.returncode}{self._describe()}")
        if "end Kernel panic" in self.console():
            raise GuestError(f"the guest's kernel panicked{self._describe()}")

    def _describe(self) -> str:
        """Returns the ends of the logs, to follow an error message."""
        logs = {"QEMU": self.qemu_log(), "console": self.console()}
        return "".join(
            f"\n--- {name} ---\n" + "\n".join(text.splitlines()[-50:])
            for name, text in logs.items()
            if text.strip()
        )
