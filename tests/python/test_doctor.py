"""`ringway doctor`, with a real daemon and sockets. The kernel's files are in a tree of our own."""

import os
import pwd

import pytest

from python.findings import expect, findings
from support.blk import IOERR, Op

HUGEPAGES = "sys/kernel/mm/hugepages/hugepages-2048kB"
PROFILE = "etc/apparmor.d/abstractions/libvirt-qemu"


def test_this_host_with_and_without_a_daemon(op):
    op.rig.serve()
    report = op.run(f"doctor --qemu-user {pwd.getpwuid(os.geteuid()).pw_name}")
    assert report.exit_code == 0, report.output
    checks = {line.split()[1] for line in report.stdout.splitlines() if line[0] != " "}
    assert checks >= {"daemon", "hugepages", "iommu", "limits", "sockets", "apparmor", "qemu"}
    expect(findings(op, "daemon"), "ok")
    op.daemon.restart("--always-poll")
    expect(findings(op, "daemon"), "ok warning", "--state-dir")
    op.daemon.stop()
    expect(findings(op, "daemon"), "failure", "start ringwayd")
    assert findings(op, "iommu")[0], "the host is still examined"


def test_a_store_that_fills_up_and_a_drive_that_goes(pool):
    pool.ok("volume create pool/thin 200M --disk vm0")
    expect(findings(pool, "storage"), "ok")
    free = pool.json("store list")[0]["free"]
    pool.ok(f"volume create pool/thick {free - (1 << 20)} --thick")
    expect(findings(pool, "storage"), "warning", "only 1 MiB left")
    guest = pool.rig.connect()
    guest.write(0, bytes(512))
    expect(findings(pool, "storage"), "failure", "is full", "will wait")
    pool.rpc("bdev_lvol_set_on_full", lvs_name="pool", on_full="error")
    assert guest.run(Op.WRITE, 8192, b"x" * 512).status == IOERR
    expect(findings(pool, "storage"), "failure", "is full", "space fail")
    pool.rpc("bdev_uring_delete", name="drive", force=True)
    expect(findings(pool, "storage"), "failure", "disk 'vm0' has lost its bdev")
    pool.ok("bdev create uring drive --path {dir}/drive.img")
    pool.daemon.stop()
    (pool.folder / "drive.img").unlink()
    pool.daemon.start()
    expect(findings(pool, "storage"), "failure", "bdev 'drive' is missing", "ringway bdev delete")


def test_what_the_nvme_driver_needs(op):
    limits = "Max open files 100000 100000 files\nMax locked memory 8388608 8388608 bytes"
    own = f"proc/{op.daemon.pid}"
    for check in ("hugepages", "iommu", "limits"):
        expect(findings(op, check, {f"{own}/limits": limits}), "ok")
    op.rpc("test_nvme", traddr="0000:01:00.0", namespaces=[{"blocks": 8192}])
    op.ok("bdev create nvme Nvme0 --address 01:00.0")
    expect(findings(op, "hugepages", {}), "ok")
    expect(findings(op, "limits", {}), "ok warning", "8 MiB", "needs 22 MiB", "LimitMEMLOCK")
    expect(findings(op, "limits", {f"{own}/limits": limits.replace("8388608", "67108864")}), "ok")
    op.ok("bdev delete Nvme0")
    op.ok("bdev create nvme Nvme0 --address 01:00.0 --pin-guest-memory")
    expect(findings(op, "hugepages", {}), "warning", "vm.nr_hugepages")
    expect(findings(op, "limits", {}), "ok warning", "64 MiB", "pins its guests' memory")
    expect(findings(op, "limits", {f"{own}/status": "CapEff:\t0000000000004000"}), "ok")
    op.daemon.restart()
    expect(findings(op, "iommu", {}), "failure", "intel_iommu=on")
    expect(findings(op, "iommu", {"sys/kernel/iommu_groups/0/type": "DMA"}), "ok", "groups: 1")
    unsafe = {"sys/module/vfio/parameters/enable_unsafe_noiommu_mode": "Y"}
    expect(findings(op, "iommu", unsafe), "warning")


def test_hugepages_and_limits(op):
    pages = {f"{HUGEPAGES}/nr_hugepages": "512", f"{HUGEPAGES}/free_hugepages": "100"}
    expect(findings(op, "hugepages", pages), "ok", "100 of 512 pages of 2 MiB")
    expect(findings(op, "hugepages", {f"{HUGEPAGES}/resv_hugepages": "100"}), "warning", "0 of 512")
    expect(findings(op, "limits", {}), "note")
    tight = {
        f"proc/{op.daemon.pid}/limits": "Max open files            256     256     files",
        "proc/sys/kernel/io_uring_disabled": "2",
        "proc/sys/fs/aio-nr": "65000",
        "proc/sys/fs/aio-max-nr": "65536",
    }
    expect(findings(op, "limits", tight), "warning " * 3, "LimitNOFILE", "type aio", "aio-max-nr")


def test_sockets_that_are_open_or_gone(op):
    me = f"--qemu-user {pwd.getpwuid(os.geteuid()).pw_name}"
    op.rig.serve()
    expect(findings(op, "sockets", flags=me), "ok ok")
    op.daemon.rpc_socket.chmod(0o666)
    op.daemon.socket_dir.chmod(0o777)
    op.daemon.socket("vm0").unlink()
    expect(
        findings(op, "sockets", flags=me), "failure failure warning", "chmod", "gone", "any time"
    )
    op.refused("doctor --qemu-user no-such-user", "there is no user")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can try a socket as another user")
def test_what_qemus_user_can_reach(op):
    flags, group = "--qemu-user nobody", pwd.getpwnam("nobody").pw_gid
    op.rig.serve()
    op.daemon.socket_dir.chmod(0o700)
    expect(findings(op, "sockets", flags=flags), "ok failure", "--socket-group")
    for path in (op.daemon.socket("vm0"), op.daemon.rpc_socket):
        os.chown(path, -1, group)
    op.daemon.socket("vm0").chmod(0o660)
    expect(findings(op, "sockets", flags=flags), "ok failure", "let nobody through")
    for folder in (op.daemon.dir, op.daemon.socket_dir):
        folder.chmod(0o755)
    expect(findings(op, "sockets", flags=flags), "ok ok", "nobody can connect to every disk")
    op.daemon.rpc_socket.chmod(0o660)
    expect(findings(op, "sockets", flags=flags), "ok warning ok", "can use the RPC socket")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can try a socket as another user")
def test_a_disk_is_tried_as_its_owner(op):
    op.rig.serve()
    op.ok("disk set-access vm0 --owner nobody")
    op.daemon.socket_dir.chmod(0o700)
    expect(findings(op, "sockets", flags="--qemu-user daemon"), "ok failure", "let nobody through")
    for folder in (op.daemon.dir, op.daemon.socket_dir):
        folder.chmod(0o755)
    expect(findings(op, "sockets", flags="--qemu-user daemon"), "ok ok", "that it owns")


def test_apparmor_and_selinux(op):
    op.rig.serve()
    folder, local = op.daemon.socket_dir, PROFILE.replace("abstractions", "local/abstractions")
    expect(findings(op, "apparmor", {"sys/module/apparmor/parameters/enabled": "Y"}), "ok")
    useless = f"/dev/shm/* rw,\n{folder}/* r,\n# {folder}/* rw,\ndeny {folder}/* w,\n"
    useless += "#include <local/abstractions/libvirt-qemu>"
    advised = f'"{folder}/*" rw,'
    expect(findings(op, "apparmor", {PROFILE: useless}), "warning", advised, local)
    for rule in (advised, "  /{dev,run}/shm/** rwk,"):
        expect(findings(op, "apparmor", {local: rule}), "ok")
    # As libvirt 11.3 has it. The old file is still there, and is not read.
    newer = {PROFILE: "  include if exists <abstractions/libvirt-qemu.d>"}
    expect(findings(op, "apparmor", newer), "warning", f"{advised}` to /{PROFILE}.d/ringway")
    # Debian 13 adds the old file to that, as deprecated.
    debian = {PROFILE: f"{newer[PROFILE]}\n  include if exists <local/abstractions/libvirt-qemu>"}
    expect(findings(op, "apparmor", debian), "ok")
    expect(findings(op, "apparmor", {local: ""}), "warning", f"to /{PROFILE}.d/ringway")
    expect(findings(op, "apparmor", {f"{PROFILE}.d/ringway": advised}), "ok")
    expect(findings(op, "selinux", {"sys/fs/selinux/enforce": "0"}), "ok", "permissive")
    expect(findings(op, "selinux", {"sys/fs/selinux/enforce": "1"}), "warning", "connectto")


def test_qemus_version(op):
    expect(findings(op, "qemu", version="6.2.0"), "warning", "7.2 or later")
    expect(findings(op, "qemu", version="7.2.9"), "ok", "reconnect=1")
    op.ok("disk create vm0 --scsi")
    expect(findings(op, "qemu", version="7.2.9"), "warning", "cuts off vm0")
    expect(findings(op, "qemu", version="10.0.2"), "ok", "reconnect-ms=1000")
    expect(findings(op, "qemu", flags="--qemu {dir}/absent"), "warning", "was not found")
