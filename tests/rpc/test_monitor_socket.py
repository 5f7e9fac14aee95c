"""The read-only socket changes nothing, shows no secret, and takes nothing from the main one."""

import json
import socket
import stat
import threading
from contextlib import ExitStack, suppress
from errno import EBUSY, EPERM

import pytest

from ringway import Client, RpcError
from support.rig import ONE_CORE, refused
from support.waiting import DEADLINE, wait_until

CLIENTS_MAX = 32
KEY = "AQBvaBFZAAAAABAA9VHgwCg3rWn8fMaX8KL01A=="


@pytest.fixture
def rig(start_rig, tmp_path):
    return start_rig(*ONE_CORE, "--monitor-socket", "watch", "--state-dir", tmp_path / "state")


@pytest.fixture
def watcher(rig):
    with Client(rig.daemon.dir / "watch", DEADLINE) as client:
        yield client


def connect(rig):
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(DEADLINE)
    sock.connect(str(rig.daemon.dir / "watch"))
    return sock


def test_every_method_but_the_listed_queries_is_refused(rig, watcher):
    rig.disk().verify()
    before, allowed = rig.state(), watcher.rpc_get_methods()
    assert {"vhost_get_controllers", "bdev_get_iostat"} < set(allowed)
    assert [name for name in allowed if "_get_" not in name] == []
    for method in set(rig.rpc("rpc_get_methods")) - set(allowed):
        with pytest.raises(RpcError) as caught:
            watcher.call(method)
        assert (caught.value.code, caught.value.reason) == (-EPERM, "read_only_socket"), method
    with connect(rig) as sock:
        delete = {"method": "vhost_delete_controller", "params": {"ctrlr": "vm0", "force": True}}
        sock.sendall(json.dumps([delete, delete | {"id": 1}]).encode())
        assert json.loads(sock.makefile().readline())[0]["error"]["code"] == -EPERM
    assert rig.state() == before


def test_a_query_cannot_reset_wait_or_walk(rig, watcher):
    rig.disk().verify()
    for method, params in [
        ("bdev_get_iostat", {"reset_mode": "all"}),
        ("bdev_get_bdevs", {"timeout": 100_000}),
        ("job_get_jobs", {"timeout": 100_000}),
        ("bdev_lvol_get_lvols", {"usage": True}),
    ]:
        with refused(-EPERM, *params):
            watcher.call(method, **params)
    assert watcher.bdev_get_iostat("vm0-disk")["bdevs"][0]["num_write_ops"] == 1


def test_no_answer_has_any_of_cephs_options(rig, watcher):
    # The second is a secret that no list of names could know.
    options = {"key": KEY, "some_token": "canary"}
    rig.rpc("bdev_rbd_register_cluster", name="main", config_param=options)
    answers = [watcher.framework_get_config(name) for name in ("bdev", "vhost_blk", "vhost_scsi")]
    for method in watcher.rpc_get_methods():
        with suppress(RpcError):
            answers.append(watcher.call(method))
    text = json.dumps(answers)
    assert "bdev_rbd_register_cluster" in text
    assert (KEY in text, "canary" in text) == (False, False)
    assert "canary" in json.dumps(rig.rpc("framework_get_config", name="bdev"))


def test_a_crowd_of_watchers_leaves_the_main_socket_working(rig, watcher):
    for number in range(50):
        rig.bdev(f"null{number}", "null")
    batch = json.dumps([{"method": "bdev_get_bdevs", "id": 1}] * 300).encode()

    def flood(sock, reads):
        with suppress(OSError):
            while True:
                sock.sendall(batch)
                while reads and (piece := sock.recv(1 << 20)) and not piece.endswith(b"\n"):
                    pass

    with ExitStack() as stack:
        crowd = [stack.enter_context(connect(rig)) for _ in range(CLIENTS_MAX)]
        threads = [threading.Thread(target=flood, args=(s, n % 2)) for n, s in enumerate(crowd)]
        for thread in threads:
            thread.start()
        with refused(-EBUSY, "32 read-only clients"):
            watcher.spdk_get_version()
        # All of the main socket's places are still there.
        clients = [stack.enter_context(Client(rig.daemon.rpc_socket, DEADLINE)) for _ in range(255)]
        assert all(client.spdk_get_version() for client in clients)
        rig.disk().verify()
        rig.disconnect()
        rig.daemon.stop()
        for thread in threads:
            thread.join(DEADLINE)
    assert not (rig.daemon.dir / "watch").exists()


def test_a_large_request_is_refused(watcher):
    with refused(-32600, "16 KiB"):
        watcher.bdev_get_bdevs("x" * 20_000)
    assert wait_until(watcher.spdk_get_version, "an answer")


def test_only_its_group_may_connect(rig, start_daemon):
    def mode(daemon):
        return stat.S_IMODE((daemon.dir / "watch").stat().st_mode)

    group = str(rig.daemon.dir.stat().st_gid)
    shared = start_daemon("--monitor-socket", "watch", "--monitor-group", group)
    assert (mode(rig.daemon), mode(shared)) == (0o600, 0o660)
    assert stat.S_IMODE(shared.rpc_socket.stat().st_mode) == 0o600
    assert "needs --monitor-socket" in start_daemon("--monitor-group", group, start=False).refusal()
