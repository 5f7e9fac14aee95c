"""The daemon's flags, sockets and privileges."""

import grp
import os
import socket
import stat
import subprocess
from pathlib import Path

import pytest

from support.daemon import RELEASE, built
from support.host import NOBODY, needs_root
from support.memory import MIB
from support.rig import CPUS, INVALID_PARAMS, refused

SOCKET_PATH_MAX = 107


def access(path):
    status = path.stat()
    return stat.S_IMODE(status.st_mode), status.st_gid


def listen(path):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()
    return listener


@pytest.fixture
def group():
    """A group that the daemon may give files to; not its own, if there is another."""
    others = [NOBODY] if os.geteuid() == 0 else os.getgroups()
    return grp.getgrgid(next((gid for gid in others if gid != os.getegid()), os.getegid()))


@pytest.mark.parametrize("flag", [None, "--socket-group", "--rpc-group"])
def test_sockets_are_private_unless_a_group_is_named(start_rig, group, flag):
    flags = [flag, group.gr_name] if flag else []
    rig = start_rig(*flags, prefix=["sh", "-c", 'umask 0 && exec "$@"', "sh"])
    rig.serve()
    sockets = {"--socket-group": rig.daemon.socket("vm0"), "--rpc-group": rig.daemon.rpc_socket}
    for opened_by, path in sockets.items():
        expected = (0o660, group.gr_gid) if opened_by == flag else (0o600, os.getegid())
        assert access(path) == expected


@needs_root
def test_needs_neither_root_nor_hugepages(start_rig):
    rig = start_rig(user=(NOBODY, NOBODY), release=True)
    image = rig.daemon.dir / "image"
    image.write_bytes(bytes(MIB))
    image.chmod(0o600)
    with refused(-13, image):
        rig.bdev("disk", "uring", filename=str(image))
    os.chown(image, NOBODY, NOBODY)
    rig.export("vm0", rig.bdev("disk", "uring", filename=str(image)))
    rig.connect().verify()
    status = Path(f"/proc/{rig.daemon.pid}/status").read_text().splitlines()
    fields = {line.split()[0]: line.split()[1:2] for line in status}
    assert (fields["Uid:"], fields["HugetlbPages:"]) == ([str(NOBODY)], ["0"])


def test_stale_sockets_are_replaced(start_rig):
    rig = start_rig()
    rig.serve()
    rig.daemon.kill()
    assert rig.daemon.socket("vm0").is_socket()
    assert rig.daemon.rpc_socket.is_socket()
    rig.daemon.start()
    rig.disk().verify()


def test_controller_replaces_no_live_socket_and_no_file(start_rig):
    rig = start_rig()
    rig.bdev("disk")
    live, file = rig.daemon.socket("live"), rig.daemon.socket("file")
    file.write_text("precious")
    with listen(live):
        inode = live.stat().st_ino
        with refused(-17, live, "listening"):
            rig.export("live", "disk")
        with refused(-17, file):
            rig.export("file", "disk")
        assert (live.stat().st_ino, file.read_text()) == (inode, "precious")
    assert not rig.describe("disk")["claimed"]


def test_second_daemon_leaves_the_first_one_s_socket(rig, start_daemon):
    second = start_daemon(start=False)
    second.rpc_socket = rig.daemon.rpc_socket
    assert str(rig.daemon.rpc_socket) in second.refusal()
    rig.daemon.client.close()
    assert rig.bdev_names() == []


def test_rpc_socket_replaces_no_file(start_daemon):
    daemon = start_daemon(start=False)
    daemon.rpc_socket.write_text("precious")
    assert str(daemon.rpc_socket) in daemon.refusal()
    assert daemon.rpc_socket.read_text() == "precious"


def test_longest_socket_path(rig):
    longest = "x" * (SOCKET_PATH_MAX - len(f"{rig.daemon.socket_dir}/"))
    rig.bdev("disk")
    before = rig.state()
    with refused(INVALID_PARAMS, "too long"):
        rig.export(longest + "x", "disk")
    assert rig.state() == before
    rig.export(longest, "disk")
    rig.connect(longest).verify()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--frobnicate"], "frobnicate"),
        (["stray"], "stray"),
        (["-m", "0xzz"], "0xzz"),
        (["-m", "0"], "CPU"),
        (["-m", "[1000]"], "1000"),
        (["--socket-group", "no-such-group"], "no-such-group"),
        (["--rpc-group", "no-such-group"], "no-such-group"),
        (["-r", "x" * 200], "too long"),
        (["-r", "absent/rpc"], "absent"),
        (["-S", "log"], "log"),
        (["-f", "absent/pid"], "absent/pid"),
    ],
    ids=lambda value: " ".join(value)[:30] if isinstance(value, list) else "",
)
def test_bad_flag_is_named(start_daemon, args, cause):
    daemon = start_daemon(*args, start=False)
    assert cause in daemon.refusal()
    assert not daemon.rpc_socket.exists()


def test_flags_of_an_spdk_service_file(start_rig, tmp_path):
    needless = "-s 1024 -u -g -p 0 --no-huge --huge-dir /nowhere --iova-mode va"
    pidfile = tmp_path / "pid"
    flags = [*needless.split(), "--disable-cpumask-locks", "--interrupt-mode", "-f", pidfile]
    rig = start_rig(*flags, "--cpumask", hex(1 << CPUS[0]))
    assert int(pidfile.read_text()) == rig.daemon.pid
    assert "--huge-dir" in rig.daemon.log()
    rig.disk().verify()
    rig.daemon.stop()
    assert not pidfile.exists()


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
def test_one_pinned_reactor_a_core(start_rig):
    rig = start_rig("-m", f"[{CPUS[0]},{CPUS[1]}]")
    reactors = rig.rpc("framework_get_reactors")["reactors"]
    assert [reactor["lcore"] for reactor in reactors] == CPUS[:2]
    for reactor in reactors:
        assert os.sched_getaffinity(reactor["tid"]) == {reactor["lcore"]}


def test_wait_for_rpc(start_rig):
    rig = start_rig("--wait-for-rpc")
    assert "framework_start_init" in rig.rpc("rpc_get_methods", current=True)
    assert rig.rpc("framework_start_init") is True
    assert rig.rpc("framework_wait_init") is True
    rig.disk().verify()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "15"])
def test_kill_instance_answers_and_exits_cleanly(start_rig, name):
    rig = start_rig()
    rig.disk().verify()
    assert rig.rpc("spdk_kill_instance", sig_name=name) is True
    assert rig.daemon.wait() == 0
    assert not rig.daemon.rpc_socket.exists()
    assert not rig.daemon.socket("vm0").exists()


def test_version(rig):
    printed = subprocess.check_output([built(RELEASE), "--version"], text=True)
    version = rig.rpc("spdk_get_version")
    assert printed.split()[-1] in version["version"]
    assert all(isinstance(version["fields"][part], int) for part in ("major", "minor", "patch"))


def test_release_build_has_no_test_methods(start_daemon):
    methods = start_daemon(release=True).rpc("rpc_get_methods")
    assert "bdev_get_bdevs" in methods
    assert not [name for name in methods if name.startswith("test_")]
