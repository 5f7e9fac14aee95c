"""Guests that stand for a fleet's hosts, and Ansible on this machine to manage them."""

import json
import os
import re
import shlex
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ringway_vm import Guest, Machine, Memory
from ringway_vm.machine import quote
from support.daemon import BUILD
from support.waiting import wait_until

ANSIBLE = BUILD / "ansible"
DRIVE = "0000:00:10.0"
HUGEPAGES = "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages"
DEADLINE = 1500
VERIFY = (
    f"ringway-perf vhost --verify --read-percent=50 --interrupts --depth=4 --timeout={DEADLINE}"
)
SWITCH_ROOT = Path(__file__).with_name("switch-root")


class Host:
    """It has an NVMe drive at DRIVE behind an IOMMU, and a spare disk /dev/vdb."""

    def __init__(self, name, image, folder):
        self.name = name
        self._console_start = 0
        # QEMU picks the port of the one way in. The guest itself can reach nothing.
        devices = ["-device", "intel-iommu,intremap=on"]
        devices += ["-netdev", "user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:0-:22"]
        devices += ["-device", "virtio-net-pci,netdev=net,romfile=", "-device", "virtio-rng-pci"]
        for drive, options, device in (
            ("root", f"file={quote(image / 'disk')},snapshot=on", "virtio-blk-pci"),
            ("spare", self._blank(folder, "spare"), "virtio-blk-pci,serial=spare"),
            ("nvme", self._blank(folder, "nvme"), f"nvme,serial={name},addr=0x10"),
        ):
            devices += ["-drive", f"id={drive},if=none,format=raw,cache=unsafe,{options}"]
            devices += ["-device", f"{device},drive={drive}"]
        machine = Machine(
            cpus=1,
            memory=[Memory(1536)],
            modules=["crc32c_generic", "ext4", "virtio_net", "virtio_rng"],
            kernel_arguments=[f"rdinit=/bin/{SWITCH_ROOT.name}", "intel_iommu=on", "net.ifnames=0"],
            machine_options=["kernel-irqchip=split"],
            qemu_arguments=devices,
            host_root=False,
            programs=[SWITCH_ROOT],
        )
        self.guest = Guest(machine, wait=False)
        forwards = self.guest.qmp.call("human-monitor-command", **{"command-line": "info usernet"})
        port = re.search(r"127\.0\.0\.1\s+(\d+)", forwards)[1]
        self.ssh_options = ["-F", "/dev/null"] + [
            f"-o{option}"
            for option in (
                f"Port={port}",
                "User=root",
                f"IdentityFile={image / 'key'}",
                "IdentitiesOnly=yes",
                "IdentityAgent=none",
                f"UserKnownHostsFile={image / 'known_hosts'}",
                "BatchMode=yes",
                "ConnectTimeout=60",
                "KexAlgorithms=curve25519-sha256",
                "ControlMaster=auto",
                f"ControlPath={folder / name}.ssh",
                f"ControlPersist={DEADLINE}",
            )
        ]

    @property
    def connection(self):
        """Its variables in an inventory."""
        arguments = shlex.join(self.ssh_options)
        return {"ansible_host": "127.0.0.1", "ansible_ssh_args": arguments, "ansible_user": "root"}

    def _blank(self, folder, drive):
        path = folder / f"{self.name}-{drive}"
        with path.open("wb") as file:
            file.truncate(256 << 20)
        return f"file={quote(path)}"

    def close(self):
        self._ssh("-O", "exit", "127.0.0.1")
        self.guest.close()

    def _ssh(self, *arguments, stdin=b""):
        command = ["ssh", *self.ssh_options, *arguments]
        return subprocess.run(
            command, input=stdin, capture_output=True, timeout=DEADLINE, check=False
        )

    def run(self, script, status=0, stdin=b""):
        """Returns standard output, followed by standard error if the script is meant to fail."""
        done = self._ssh("127.0.0.1", f"set -e -o pipefail; {script}", stdin=stdin)
        out, err = done.stdout.decode(), done.stderr.decode()
        assert done.returncode == status, f"{self.name}: {script}\n{out}{err}{self.journal()}"
        return (out + err if status else out).strip()

    def journal(self):
        return self._ssh("127.0.0.1", "journalctl --lines=40 --unit='ringway*'").stdout.decode()

    def wait_until_booted(self):
        def answers():
            assert self.guest.process.poll() is None, self.guest.qemu_log()
            return "Multi-User System" in self.guest.console()[self._console_start :]

        try:
            wait_until(answers, f"{self.name} to boot", DEADLINE)
        except AssertionError as error:
            raise AssertionError(self.guest.console()) from error

    def reset(self):
        """Cuts the power. What was written before is kept."""
        self.run("sync")
        self._ssh("-O", "exit", "127.0.0.1")
        self._console_start = len(self.guest.console())
        self.guest.qmp.call("system_reset")

    def install(self, deb, environment=""):
        """Returns all that dpkg says."""
        script = f"cat >/tmp/new.deb; {environment} dpkg --install /tmp/new.deb 2>&1"
        return self.run(script, stdin=deb.read_bytes())

    def verify(self, disk, *flags):
        """Writes to a disk and checks what it reads. Later flags override earlier ones."""
        self.run(f"{VERIFY} --count=16 {' '.join(flags)} /run/ringway/disks/{disk}")

    @contextmanager
    def verifying_load(self):
        """A front end writes and checks the disk "vm" throughout, and must see two daemons."""

        def wait_for_writes(*, not_from=None):
            def writing():
                self.run("systemctl --quiet is-active load || { cat /tmp/load >&2; false; }")
                pid = self.daemon_pid()
                stats = self.run(f"ringway rpc bdev_get_iostat '{query}' || true")
                writes = stats and json.loads(stats)["bdevs"][0]["num_write_ops"]
                return pid not in (0, not_from) and writes and writes > 8 and pid

            return wait_until(writing, "the load to write", DEADLINE)

        query = json.dumps({"name": "pool/vm"})
        self.run("ringway rpc bdev_reset_iostat")
        load = f"{VERIFY} --reconnect --quiet --json --size=64k --time=3600 /run/ringway/disks/vm"
        output = "--property=StandardOutput=truncate:/tmp/load"
        self.run(f"systemd-run --quiet --collect --unit=load {output} {load}")
        try:
            first = wait_for_writes()
            yield
            wait_for_writes(not_from=first)
        finally:
            report = self.run("systemctl stop load || true; cat /tmp/load")
        # A run that fails prints no result.
        assert report.startswith("{"), report
        assert json.loads(report)["total"]["blocks_read_back"] > 0

    def daemon_pid(self):
        return int(self.run("systemctl show --property=MainPID --value ringway"))

    def version(self):
        return self.run("dpkg-query --show --showformat='${Version}' ringway")


@dataclass
class Play:
    output: str

    def count(self, host, what):
        """A figure of the recap, or None for a host that the play did not reach."""
        found = re.search(rf"^{host.name} +:.* {what}=(\d+)", self.output, re.MULTILINE)
        return found and int(found[1])

    def diff_has(self, sign, text):
        return any(line.startswith(sign) and text in line for line in self.output.splitlines())


def play(playbook, hosts, folder, *flags, fails=False, prefix=()):
    """Runs a playbook of the installed collection. `hosts` maps each Host to its variables.

    `prefix` is a command that runs Ansible.
    """
    inventory = {
        host.name: {
            **host.connection,
            "ansible_python_interpreter": "/usr/bin/python3",
            **variables,
        }
        for host, variables in hosts.items()
    }
    folder = Path(tempfile.mkdtemp(dir=folder))
    (folder / "inventory.json").write_text(json.dumps({"ringway": {"hosts": inventory}}))
    (folder / "ansible.cfg").write_text(
        "[defaults]\ntimeout = 120\n[connection]\npipelining = true\n"
    )
    settings = {
        "ANSIBLE_CONFIG": str(folder / "ansible.cfg"),
        "ANSIBLE_HOME": str(folder),
        "ANSIBLE_COLLECTIONS_PATH": str(ANSIBLE / "collections"),
        "LC_ALL": "C.UTF-8",
    }
    program = ANSIBLE / "venv/bin/ansible-playbook"
    done = subprocess.run(
        [*prefix, program, "-i", folder / "inventory.json", f"ringway.fleet.{playbook}", *flags],
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=DEADLINE,
        check=False,
    )
    print(done.stdout)
    assert done.returncode == (2 if fails else 0), [host.journal() for host in hosts]
    return Play(done.stdout)
