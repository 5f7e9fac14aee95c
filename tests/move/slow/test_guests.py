"""Real guests that verify what they write, while their disks move."""

import grp
import os
import shutil
import signal
import socket
import sys
import uuid
from contextlib import ExitStack, closing
from xml.etree import ElementTree

import pytest

from move.command import migrating
from move.stores import Stores
from ringway_vm import MIGRATABLE_MEMORY, Disk, Guest, GuestError, Machine, host
from ringway_vm.agent import Agent
from ringway_vm.channel import Channel
from ringway_vm.initramfs import build_initramfs
from ringway_vm.kernel import guest_kernel
from support.host import NOBODY
from support.libvirtd import Libvirtd
from support.memory import MIB
from support.rig import Fault
from support.waiting import wait_until

MIGRATION_S = 120
# Each round has other data, so a write that is lost shows. The second half is written only once.
LOAD = """
fio="fio --name=job --filename=/dev/vda --thread --ioengine=libaio --direct=1 --iodepth=8"
fio="$fio --verify_fatal=1 --verify_state_save=0 --clocksource=clock_gettime --disk_util=0"
once="$fio --rw=write --bs=64k --offset=4m --size=4m --verify=xxhash"
$once --do_verify=0 >/out
round=1
until [ -e /stop ]; do
    $fio --rw=randwrite --bs=16k --size=4m --fsync=64 --verify=pattern \
        --verify_pattern=$((round + 305419896)) >/out 2>&1 || break
    round=$((round + 1))
done
[ -e /stop ] && $once --verify_only >/out &&
    grep -q 'err= 0' /out && touch /verified
touch /ended
"""
START = f"cat >/load <<'END'\n{LOAD}\nEND\nsetsid sh /load </dev/null >/dev/null 2>&1 &"
CONCLUDE = """
[ ! -e /ended ] || { cat /out; exit 1; }
touch /stop
until [ -e /ended ]; do sleep 0.1; done
[ -e /verified ] || { cat /out; exit 1; }
! dmesg | grep -E 'I/O error|is not a head'
"""


@pytest.fixture
def sshd(shared_sshd):
    shared_sshd.restore()
    return shared_sshd


def start_hosts(start_rig, tmp_path, *flags):
    rigs = [start_rig("--state-dir", tmp_path / name, *flags) for name in "ab"]
    for rig, name in zip(rigs, "ab", strict=True):
        rig.folder = tmp_path / f"{name}-files"
        rig.folder.mkdir()
    return [Stores(rig, "pool", faulty=False) for rig in rigs]


def wait_for_io(side, volume="pool/v"):
    def counts():
        (stats,) = side.rig.rpc("bdev_get_iostat", name=volume)["bdevs"]
        return stats["num_write_ops"], stats["num_read_ops"]

    writes, reads = counts()
    wait_until(lambda: counts()[0] > writes + 300 and counts()[1] > reads + 300, "verified I/O", 60)


def assert_is_empty(side):
    assert (side.volumes(), side.transits(), side.rig.rpc("vhost_get_controllers")) == ({}, {}, [])


def lose_a_drive_and_rebuild(side):
    rig = side.rig
    rig.faults["second"].set(fail=["read", "write", "flush"])
    wait_until(lambda: "degraded" in str(rig.rpc("bdev_get_health", name="raid")), "the failure")
    wait_for_io(side, "mirrored/v")
    rig.rpc("bdev_raid_remove_base_bdev", name="second")
    rig.rpc(
        "bdev_raid_add_base_bdev", raid_bdev="raid", base_bdev=rig.bdev("spare", "uring", 48 * MIB)
    )
    side.client.job_wait(side.client.job_get_jobs()[-1]["id"])
    rig.rpc("bdev_raid_remove_base_bdev", name="first")
    wait_for_io(side, "mirrored/v")


def test_a_guest_lives_through_a_rebuild_a_move_and_a_migration_there_and_back(
    start_rig, tmp_path, sshd
):
    home, away = start_hosts(start_rig, tmp_path)
    rig = home.rig
    rig.bdev("first", "uring", 48 * MIB)
    rig.faults["second"] = Fault(rig.daemon, "second", rig.bdev("file", "uring", 48 * MIB))
    rig.rpc("bdev_raid_create", name="raid", raid_level="1", base_bdevs=["first", "second"])
    home.client.bdev_lvol_create_lvstore("raid", "mirrored")
    home.ringway("volume", "create", "mirrored/v", "8M", "--disk", "vm0")

    def machine(side, *arguments):
        monitor = side.rig.daemon.dir / "qmp"
        return Machine(
            disks=[Disk(side.rig.daemon.socket("vm0"))],
            memory=[MIGRATABLE_MEMORY],
            host_root=False,
            programs=["fio"],
            qemu_arguments=["-qmp", f"unix:{monitor},server=on,wait=off", *arguments],
        )

    def assert_cannot_migrate(guest):
        with pytest.raises(GuestError, match="LOG"):
            guest.qmp.call("migrate", uri=f"unix:{tmp_path}/nowhere")

    with ExitStack() as stack:
        guest = stack.enter_context(Guest(machine(home)))
        guest.run(START)
        wait_for_io(home, "mirrored/v")
        lose_a_drive_and_rebuild(home)
        home.ringway("volume", "move", "mirrored/v", "pool")
        home.client.bdev_lvol_delete_lvstore("mirrored")
        wait_for_io(home)
        assert_cannot_migrate(guest)

        for trouble in home, None, home, None:  # killed as the source, then as the destination
            incoming = f"unix:{away.rig.daemon.dir}/{uuid.uuid4().hex[:8]}"
            target = stack.enter_context(Guest(machine(away, "-incoming", incoming), wait=False))
            speed = {"max-bandwidth": MIB if trouble else 1 << 30}
            guest.qmp.call("migrate-set-parameters", **speed)
            daemons, monitor = (home.rig.daemon, away.rig.daemon), home.rig.daemon.dir / "qmp"
            with migrating(sshd, *daemons, monitor, "--incoming", incoming) as command:
                if trouble:
                    wait_until(lambda: is_migrating(guest), "QEMU to migrate")  # noqa: B023
                    wait_for_io(home)
                    trouble.rig.daemon.kill()
                    trouble.rig.daemon.start()
                command.wait(1 if trouble else 0, MIGRATION_S)
            if trouble:
                target.close()
            else:
                assert guest.process.wait(30) == 0
                guest, home, away = target, away, home
            wait_for_io(home)
            assert_is_empty(away)
            assert_cannot_migrate(guest)
        guest.run(CONCLUDE)


def is_migrating(guest):
    return guest.qmp.call("query-migrate").get("status") == "active"


# libvirt gives whole MiB, which an emulated guest does not survive; see MIGRATABLE_MEMORY.
EMULATOR = """#!/bin/bash
for word; do
    [ "$last" = -m ] && word=524416k
    words+=("${{word//536870912/537001984}}")
    last=$word
done
exec {qemu} "${{words[@]}}"
"""


def define(libvirtd, side, folder):
    machine, kernel = Machine(host_root=False, programs=["fio"]), guest_kernel()
    shutil.copy(kernel.quickest, folder / "kernel")
    (folder / "initrd").write_bytes(build_initramfs(kernel, machine))
    (folder / "qemu").write_text(EMULATOR.format(qemu=host.find_program(host.QEMU)))
    (folder / "qemu").chmod(0o755)
    xml = side.ringway("libvirt-xml", "--domain", "vm", "--memory=512M", "--accel=tcg", "vm0")
    root = ElementTree.fromstring(xml[xml.index("<domain") :])
    boot = {"kernel": folder / "kernel", "initrd": folder / "initrd"}
    for tag, text in (boot | {"cmdline": machine.kernel_command_line()}).items():
        ElementTree.SubElement(root.find("os"), tag).text = str(text)
    devices = root.find("devices")
    ElementTree.SubElement(devices, "emulator").text = str(folder / "qemu")
    channel = ElementTree.SubElement(devices, "channel", type="unix")
    ElementTree.SubElement(channel, "source", mode="connect", path=str(folder / "agent"))
    ElementTree.SubElement(channel, "target", type="virtio", name="ringway.agent")
    return libvirtd.define(ElementTree.tostring(root, encoding="unicode"))


@pytest.mark.skipif(os.geteuid() != 0, reason="a system libvirtd needs root")
def test_libvirt_migrates_a_guest_there_and_back(start_rig, tmp_path, sshd):
    home, away = start_hosts(start_rig, tmp_path, "--socket-group", grp.getgrgid(NOBODY).gr_name)
    home.ringway("volume", "create", "pool/v", "8M", "--disk", "vm0")
    with ExitStack() as stack:
        for side in home, away:
            side.rig.daemon.dir.chmod(0o711)
            side.rig.daemon.socket_dir.chmod(0o711)
            side.libvirtd = stack.enter_context(closing(Libvirtd()))
            stack.callback(lambda side=side: print(side.libvirtd.log()[-2000:], file=sys.stderr))
        (folder := home.libvirtd.dir / "vm").mkdir()
        shutil.chown(folder, 64055)
        server = stack.enter_context(
            socket.create_server(str(folder / "agent"), family=socket.AF_UNIX)
        )
        server.settimeout(30)
        (folder / "agent").chmod(0o666)

        def accept():
            channel = Channel(lambda: None, server.accept()[0])
            return Agent(stack.enter_context(closing(channel)), lambda: "")

        define(home.libvirtd, home, folder).create()
        agent = accept()
        agent.wait_ready(120)
        agent.start(START).wait()
        wait_for_io(home)

        for index, trouble in enumerate(["kill", None, "link", None]):
            options = ["-c", home.libvirtd.uri, "--remote-connect", away.libvirtd.uri, "--"]
            options += ["--migrateuri", f"unix://{folder}/memory{index}"]
            options += ["--bandwidth", "1" if trouble else "1000"]
            with migrating(sshd, home.rig.daemon, away.rig.daemon, "vm", *options) as command:
                if trouble:
                    domain = home.libvirtd.connection.lookupByName("vm")
                    wait_until(lambda: domain.jobStats().get("memory_processed"), "libvirt")  # noqa: B023
                if trouble == "kill":
                    command.process.kill()
                elif trouble == "link":
                    sshd.cut()
                    wait_until(lambda: "Waiting to resolve" in command.output(), "the command", 60)
                    wait_for_io(home)
                    sshd.restore()
                command.wait({"kill": -signal.SIGKILL, "link": 1, None: 0}[trouble], MIGRATION_S)
            agent = accept()
            if not trouble:
                home, away = away, home
            wait_for_io(home)
            assert_is_empty(away)
            assert not away.libvirtd.connection.listAllDomains()
            assert home.libvirtd.connection.lookupByName("vm").isPersistent()
            assert not home.rig.controller()["migratable"]
        agent.start(CONCLUDE).wait()
