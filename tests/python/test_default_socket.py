"""Which socket is used when none is named. Both defaults are moved to the test's own folders."""

import os

import pytest

from ringway import Client, TransportError, connection

STRANGER = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a daemon as another")


@pytest.fixture
def defaults(monkeypatch, tmp_path):
    for name in ("RINGWAY_SOCKET", "SUDO_UID"):
        monkeypatch.delenv(name, raising=False)

    def move(service=tmp_path / "absent/rpc.sock", spdk=tmp_path / "spdk.sock"):
        monkeypatch.setattr(connection, "SERVICE_SOCKET", str(service))
        monkeypatch.setattr(connection, "MONITOR_SOCKET", str(service.with_name("monitor.sock")))
        monkeypatch.setattr(connection, "DEFAULT_SOCKET", str(spdk))

    return move


def pid_found():
    with Client() as client:
        return client.peer().pid


def test_the_service_comes_first_and_spdks_path_second(defaults, start_daemon):
    service, other = start_daemon(), start_daemon()
    defaults(service.rpc_socket, other.rpc_socket)
    assert pid_found() == service.pid
    service.stop()
    assert pid_found() == other.pid
    other.stop()
    with pytest.raises(TransportError, match=f"cannot connect to {service.rpc_socket}"):
        pid_found()


def test_a_client_finds_a_service_that_starts_later(defaults, daemon, tmp_path):
    defaults(tmp_path / "run/rpc.sock")
    with Client() as client:
        with pytest.raises(TransportError, match=r"spdk\.sock"):
            client.rpc_get_methods()
        (tmp_path / "run").symlink_to(daemon.dir)
        assert client.peer().pid == daemon.pid


@needs_root
def test_another_users_socket_is_used_only_with_a_reason(defaults, start_daemon, monkeypatch):
    daemon = start_daemon(user=(STRANGER, STRANGER))
    defaults(spdk=daemon.rpc_socket)
    for _ in range(2):
        with pytest.raises(TransportError, match=f"belongs to user {STRANGER}.*-s"):
            Client().bdev_null_create("sent", 8, 512)
    assert daemon.rpc("bdev_get_bdevs") == []
    with monkeypatch.context() as patch:
        patch.setenv("SUDO_UID", str(STRANGER))
        assert pid_found() == daemon.pid
    os.chown(daemon.rpc_socket, -1, os.getegid())
    daemon.rpc_socket.chmod(0o660)
    assert pid_found() == daemon.pid
