"""The role in a container without systemd, from check mode on a fresh one to an upgrade."""

import json
import subprocess
from pathlib import Path
from typing import ClassVar

import pytest

from fleet.hosts import VERIFY, play
from support.daemon import BUILD
from support.waiting import wait_until

SECRET = "0123456789abcdef" * 4
STORAGE = {
    "bdevs": [{"name": "d", "type": "uring", "path": "/var/lib/ringway/images/d", "size": "128M"}],
    "stores": [{"name": "pool", "bdev": "d"}],
    "volumes": [{"name": "pool/vm", "size": "8M", "key_file": "/etc/ringway/keys/acme"}],
    "limits": [{"bdev": "pool/vm", "iops": 100}],
    "disks": [{"name": "vm", "bdev": "pool/vm", "serial": "0042", "labels": {"tenant": "acme"}}],
}
TRACES = "find /etc /usr/bin /usr/sbin /run /var/cache /var/lib /var/log -name '*ringway*'"


class Container:
    """Ansible runs inside it, without the right to look into other users' processes."""

    name = "box"
    connection: ClassVar = {"ansible_connection": "local", "ansible_become": False}

    def __init__(self, keeper, folder, deb):
        (first,) = Path(f"/proc/{keeper.pid}/task/{keeper.pid}/children").read_text().split()
        self.prefix = ["nsenter", f"--target={first}", "--all", "--root", "--wd"]
        self.prefix += ["setpriv", "--bounding-set=-sys_ptrace,-sys_admin"]
        self.folder = folder
        self.variables = {"ringway_deb": str(deb), "ringway_storage": STORAGE}
        self.variables |= {"ringway_keys": {"acme": SECRET}, "ringway_monitor_users": ["nobody"]}
        self.variables |= {"ringway_exporter": False, "ringway_exporter_options": ["--listen=9743"]}

    def run(self, script):
        command = [*self.prefix, "sh", "-ec", script]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def journal(self):
        return self.run("tail -40 /var/log/ringway.log || true")

    def pid(self):
        return json.loads(self.run("ringway rpc framework_get_reactors"))["pid"]

    def play(self, *flags, fails=False, **variables):
        """Each run is as talkative as it can be, and must not tell a secret."""
        hosts = {self: self.variables | variables}
        flags = ("--diff", "-vvv", *flags)
        done = play("deploy", hosts, self.folder, *flags, fails=fails, prefix=self.prefix)
        assert SECRET not in done.output
        return done


@pytest.fixture
def box(deb, tmp_path):
    for name in ("mounts", "plays"):
        (tmp_path / name).mkdir()
    command = ["unshare", "--mount", "--pid", "--net", "--ipc", "--uts", "--kill-child"]
    command += [Path(__file__).with_name("container"), tmp_path / "mounts"]
    command += [BUILD, tmp_path / "plays"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        assert keeper.stdout.readline() == b"ready\n"
        yield Container(keeper, tmp_path / "plays", deb)


def test_a_container_is_checked_deployed_and_restarted(box):
    before = box.run(TRACES)
    checked = box.play("--check", ringway_daemon_options=["--call-timeout=30"])
    assert checked.diff_has("+", "disks: vm")
    assert checked.diff_has("+", "/etc/ringway/keys/acme")
    assert box.run(TRACES) == before

    assert "systemd does not run here" in box.play().output
    box.run(f"{VERIFY} --count=16 /run/ringway/disks/vm")
    assert box.run("stat -c '%a %U' /etc/ringway/keys/acme") == "400 ringway"
    watcher = "setpriv --reuid=nobody --regid=nogroup --init-groups ringway"
    assert "pool/vm" in box.run(f"{watcher} --socket /run/ringway/monitor.sock rpc bdev_get_bdevs")
    first = box.pid()
    assert box.run(f"stat -c %U /proc/{first}") == "ringway"
    assert box.play().count(box, "changed") == 0
    records = box.run("cat /var/log/ringway.log; ringway dump; ringway luks list")
    assert ("key_file: /etc/ringway/keys/acme" in records, SECRET in records) == (True, False)

    box.variables["ringway_deb"] = None
    assert box.play("--check", ringway_daemon_options=["--call-timeout=30"]).count(box, "changed")
    assert box.pid() == first
    load = f"{VERIFY} --reconnect --quiet --json --size=64k --time=600 /run/ringway/disks/vm"
    vm = box.run(f"{load} >/run/load 2>&1 & echo $!")
    wait_until(lambda: "connected" in box.run("ringway disk list"), "the load to connect")
    box.play(ringway_daemon_options=["--call-timeout=30"])
    assert "connected" in box.run("ringway disk list")
    box.run(f"kill {vm}")
    report = wait_until(lambda: box.run("cat /run/load"), "the load to end")
    assert json.loads(report)["total"]["blocks_read_back"] > 0
    assert "--call-timeout=30" in box.run(f"cat /proc/{box.pid()}/cmdline")
    assert "--listen=9743" in box.run("cat /etc/default/ringway")

    # After a crash its socket is still there, and the next run starts it with the same flags.
    box.run(f"kill -KILL {box.pid()}")
    box.play()
    assert "--call-timeout=30" in box.run(f"cat /proc/{box.pid()}/cmdline")
    box.run(f"{VERIFY} --count=16 /run/ringway/disks/vm")

    refused = box.play(fails=True, ringway_keys={"acme": f"new-{SECRET}"})
    assert "holds another passphrase" in refused.output
    assert box.run("cat /etc/ringway/keys/acme") == SECRET
