"""The Debian package and its systemd service."""

import subprocess
from contextlib import contextmanager

from fleet.hosts import DEADLINE, HUGEPAGES
from support.waiting import wait_until

DISKS = (["vm"], ["scsi", "--scsi"])
# Writes the first blocks, which a later run with no writes can check.
FILL = ("--read-percent=0", "--sequential", "--count=16", "--size=64k")
CHECK = ("--read-percent=100", *FILL[1:])


def test_lintian_accepts_the_package(deb):
    command = ["lintian", "--allow-root", "--fail-on=error,warning", deb]
    subprocess.run(command, check=True, timeout=DEADLINE)


def test_qemus_user_reaches_the_disks_but_not_the_rpc_socket(fleet, b):
    def run_as(user, command, status):
        return b.run(f"setpriv --reuid={user} --regid=nogroup --init-groups {command}", status)

    read = "ringway-perf vhost --interrupts --count=1 --depth=1 /run/ringway/disks/vm"
    run_as("libvirt-qemu", read, 0)
    assert "Permission denied" in run_as("libvirt-qemu", "ringway rpc bdev_get_bdevs", 1)
    assert "Permission denied" in run_as("libvirt-qemu", "ls /var/lib/ringway", 2)
    assert "Permission denied" in run_as("nobody", read, 1)


def test_the_exporter_runs_without_root_and_can_change_nothing(fleet, b):
    assert fleet.a.run("systemctl is-enabled ringway-exporter", 1) == "disabled"
    assert b.run("systemctl is-enabled ringway-exporter") == "enabled"
    scrape = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:9743/metrics').read())"
    text = b.run(f'for i in $(seq 120); do python3 -c "{scrape}" 2>&- && break; sleep 1; done')
    assert ("ringway_up 1.0" in text, 'disk="vm"' in text) == (True, True)
    assert b.run("stat -c %u /proc/$(systemctl show -P MainPID ringway-exporter)") != "0"
    watcher = "setpriv --reuid=nobody --regid=nogroup --groups=ringway-monitor"
    assert "read-only socket" in b.run(f"{watcher} ringway rpc vhost_save_usage", 1)


def test_the_daemon_is_confined_and_watched(fleet, b):
    status = dict(
        line.split(":\t") for line in b.run(f"cat /proc/{b.daemon_pid()}/status").split("\n")
    )
    assert status["Uid"].split() == [b.run("id -u ringway")] * 4
    assert (int(status["CapBnd"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")

    def last_beat():
        return b.run("systemctl show --value --property=WatchdogTimestampMonotonic ringway")

    started = b.run("systemctl show --value --property=ActiveEnterTimestampMonotonic ringway")
    wait_until(lambda: int(last_beat()) > int(started) + 5_000_000, "the watchdog", DEADLINE)


def test_the_daemon_comes_back_after_a_crash(fleet, a):
    with a.verifying_load():
        a.run(f"kill -KILL {a.daemon_pid()}")


@contextmanager
def data_kept(host):
    for disk in DISKS:
        host.verify(*disk, *FILL)
    yield
    for disk in DISKS:
        host.verify(*disk, *CHECK)


def test_drives_hugepages_and_disks_outlast_a_reboot(fleet, a):
    with data_kept(a):
        a.reset()
        a.wait_until_booted()
    assert a.run(f"cat {HUGEPAGES}") == "8"


def test_a_key_is_a_credential_that_only_root_has_on_disk(fleet, b):
    assert "only zeros" in b.run("ringway volume create pool/secret 4M --encrypt --key-file key", 1)
    b.run("umask 077; mkdir -p /etc/ringway/keys; head -c 64 /dev/urandom >/etc/ringway/keys/own")
    b.run("systemctl restart ringway")
    b.run("ringway volume create pool/secret 4M --encrypt --key-file key_own --disk secret")
    b.verify("secret", *FILL)
    b.run(f"kill -KILL {(killed := b.daemon_pid())}")
    wait_until(lambda: int(b.daemon_pid()) not in (0, int(killed)), "a new daemon", DEADLINE)
    b.run("systemctl start ringway")
    b.verify("secret", *CHECK)
    b.run("ringway disk delete secret; ringway volume delete pool/secret --destroy-data")
    b.run("rm /etc/ringway/keys/own; systemctl restart ringway")


def test_a_purge_keeps_the_disks(fleet, b):
    with data_kept(b):
        assert "are kept" in b.run("dpkg --purge ringway")
        b.run("test ! -e /usr/sbin/ringwayd -a ! -e /run/ringway/rpc.sock")
        b.install(fleet.deb)
