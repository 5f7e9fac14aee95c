"""The role and the playbook for VMs."""

import copy
import json
import re

from fleet.hosts import DEADLINE, DRIVE, HUGEPAGES
from support.waiting import wait_until

NQN = "nqn.2026-01.test:far"
# Each task that is left out saves an emulated CPU seconds.
STORAGE_ONLY = {"ringway_deb": None, "ringway_ceph_files": {}, "ringway_daemon_options": None}
STORAGE_ONLY |= {"ringway_exporter": None}


def iops_limit(host):
    [volume] = json.loads(host.run("""ringway rpc bdev_get_bdevs '{"name": "pool/vm"}'"""))
    return volume["assigned_rate_limits"]["rw_ios_per_sec"]


def test_check_mode_on_a_new_host_foresees_and_changes_nothing(bare_fleet, first_check):
    checked, traces = first_check
    assert traces == ["", ""]
    assert all(checked.count(host, "changed") >= 4 for host in bare_fleet.hosts)
    for line in (f"+{DRIVE}", "+2M: 8", "+disks: vm", '+RINGWAYD_OPTIONS="--cpumask=[0]"'):
        assert line in checked.output
    assert "Would install librbd1, nvme-cli." in checked.output
    assert "KEY" not in checked.output


def test_the_deployed_hosts_serve_their_disks(fleet):
    for host in fleet.hosts:
        host.verify("vm")
        host.verify("scsi", "--scsi")
        assert iops_limit(host) == 10
    assert fleet.a.run(f"cat {HUGEPAGES}") == "8"
    assert fleet.b.run(f"cat /proc/{fleet.b.daemon_pid()}/cmdline").endswith("--cpumask=[0]\0")
    scrape = (
        "exec 3<>/dev/tcp/127.0.0.1/9743; printf 'GET /metrics HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
    )
    wait_until(lambda: "ringway_up 1" in fleet.b.run(f"({scrape}) || true"), "metrics", DEADLINE)


def test_a_second_run_changes_nothing_and_shows_no_key(fleet):
    pids = [host.daemon_pid() for host in fleet.hosts]
    again = fleet.play("deploy", "--diff", "-vvv")
    assert [again.count(host, "changed") for host in fleet.hosts] == [0, 0]
    assert [host.daemon_pid() for host in fleet.hosts] == pids
    assert "FILEKEY" not in again.output + fleet.b.run("journalctl --no-pager")
    assert fleet.b.run("stat -c '%a %U %G' /etc/ceph/*") == "640 root ringway"


def test_check_mode_shows_the_planners_difference(fleet, b):
    storage = copy.deepcopy(fleet.variables[b]["ringway_storage"])
    storage["limits"][0]["iops"] = "25k"
    storage["x-secret"] = "DOCKEY"
    checked = fleet.play(
        "deploy",
        "--check",
        "--diff",
        "-vvv",
        only=b,
        ringway_storage=storage,
        **STORAGE_ONLY,
    )
    assert checked.count(b, "changed") == 1
    assert checked.diff_has("-", "iops: 10")
    assert checked.diff_has("+", "iops: 25")
    assert iops_limit(b) == 10
    assert "DOCKEY" not in checked.output + b.run("journalctl --no-pager")


def test_bad_settings_are_refused_before_they_do_harm(fleet):
    a, b = fleet.hosts
    pid = b.daemon_pid()
    refused = fleet.play(
        "deploy",
        fails=True,
        ringway_deb=None,
        ringway_hugepages=None,
        ringway_ceph_files={},
        ringway_drives="{{ ['0000:00:01.0'] if inventory_hostname == 'a' else None }}",
        ringway_daemon_options=["--cpumask=[7]"],
    )
    assert "0000:00:01.0 is not an NVMe drive" in refused.output
    assert DRIVE in a.run("cat /etc/ringway/drives")
    assert "ringwayd does not start with these flags" in refused.output
    assert "[0]" in b.run("cat /etc/default/ringway")
    assert b.daemon_pid() == pid


def test_a_vm_is_defined_once_and_its_unprivileged_qemu_connects(fleet, a):
    vm = {"name": "db & co", "disks": ["vm"], "memory": "64M", "cpus": 1, "accel": "tcg"}
    vm |= {"autostart": True}
    virsh = "virsh --quiet --connect=qemu:///system"
    # The second entry finds the first one's work.
    defined = fleet.play("vms", "--diff", only=a, ringway_vms=[vm, vm])
    try:
        assert defined.diff_has("+", "/run/ringway/disks/vm")
        assert re.findall(r"(\w+): \[a\] => \(item", defined.output) == ["changed", "ok"]
        assert "/run/ringway/disks/" in a.run("cat /etc/apparmor.d/local/abstractions/libvirt-qemu")
        assert a.run(f"{virsh} list --all --autostart --name") == vm["name"]

        second = fleet.play("vms", only=a, fails=True, ringway_vms=[vm | {"name": "second"}])
        assert "domain 'db & co' has the disk 'vm'" in second.output
        storage = fleet.variables[a]["ringway_storage"]
        storage = storage | {"disks": storage["disks"][1:]}
        unchanged = STORAGE_ONLY | {"ringway_drives": None, "ringway_hugepages": None}
        pruned = fleet.play(
            "deploy", only=a, fails=True, ringway_storage=storage, ringway_prune=True, **unchanged
        )
        assert "domain 'db & co' has it" in pruned.output

        a.run(f"{virsh} start --paused 'db & co'")
        # Debian 12's QEMU does not get over a restart while it is paused.
        assert "is paused" in a.run("ringway restart", 1)
        [disk] = json.loads(a.run("""ringway rpc vhost_get_controllers '{"name": "vm"}'"""))
        [session] = disk["sessions"]
        assert a.run(f"stat -c %U /proc/{session['pid']}/") == "libvirt-qemu"
    finally:
        a.run(f"{virsh} destroy 'db & co' || true; {virsh} undefine 'db & co'")
        a.run("systemctl stop libvirtd.service")


def test_a_fabrics_disk_gets_its_package_and_is_connected_as_the_service_starts(fleet, b):
    """The target is the guest's own kernel, so a real reboot would take that away too."""
    b.run(f"""modprobe nvmet_tcp; mkdir /run/configfs; mount -t configfs none /run/configfs
        cd /run/configfs/nvmet; truncate --size=8M /srv/far
        mkdir subsystems/{NQN} subsystems/{NQN}/namespaces/1 ports/1
        cd subsystems/{NQN}; echo 1 >attr_allow_any_host
        echo -n /srv/far >namespaces/1/device_path; echo 1 >namespaces/1/enable
        cd ../../ports/1; echo tcp >addr_trtype; echo ipv4 >addr_adrfam
        echo 127.0.0.1 >addr_traddr; echo 4420 >addr_trsvcid
        ln -s ../../subsystems/{NQN} subsystems/""")
    storage = {
        "bdevs": [{"name": "far", "type": "nvmf", "address": "127.0.0.1", "nqn": NQN}],
        "disks": [{"name": "far", "bdev": "far"}],
    }
    fleet.play("deploy", only=b, ringway_storage=storage, **STORAGE_ONLY)
    b.verify("far")

    b.run(f"systemctl stop ringway ringway-apply; nvme disconnect --nqn={NQN}")
    b.run("systemctl start ringway")
    wait_until(lambda: "far" in b.run("ls /run/ringway/disks").split(), "the disk", DEADLINE)
    b.verify("far")

    fleet.play("deploy", only=b, ringway_prune=True, **STORAGE_ONLY)
    b.run("test ! -e /run/ringway/disks/far -a ! -e /etc/ringway/boot.yaml")


def test_images_go_in_and_out_where_the_service_sees_no_file(fleet, b):
    """It has a /tmp of its own. The export is made by a user who is only in the RPC group."""
    b.run("cd /tmp; head -c 2M /dev/urandom >disk; qemu-img convert -O qcow2 disk download")
    storage = {"volumes": [{"name": "pool/golden", "image": "/tmp/download", "freeze": True}]}
    fleet.play("deploy", only=b, ringway_storage=storage, **STORAGE_ONLY)
    operator = "setpriv --reuid=nobody --regid=ringway --clear-groups"
    b.run(f"{operator} ringway volume export pool/golden /tmp/out; cmp /tmp/disk /tmp/out")
    b.run("ringway volume delete --destroy-data pool/golden")
