"""The client against servers that misbehave."""

import json
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from ringway import Client, RpcError, TransportError
from support.daemon import ROOT
from support.waiting import DEADLINE


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory(prefix="rw-", dir="/tmp") as folder:
        yield Path(folder, "rpc")


@pytest.fixture
def serve(path):
    """serve(*handlers) has each handler(socket, request) answer one connection."""
    threads = []

    def run(listener, handlers):
        with listener:
            for handler in handlers:
                with listener.accept()[0] as peer, suppress(ConnectionError):
                    handler(peer, json.loads(peer.recv(65536)))

    def start(*handlers):
        listener = socket.create_server(str(path), family=socket.AF_UNIX)
        listener.settimeout(DEADLINE)
        threads.append(threading.Thread(target=run, args=(listener, handlers)))
        threads[-1].start()

    yield start
    for thread in threads:
        thread.join()


def echo(peer, request):
    """Answers with the parameters, a byte at a time."""
    reply = {"jsonrpc": "2.0", "id": request["id"], "result": request.get("params")}
    for byte in json.dumps(reply, ensure_ascii=False).encode():
        peer.send(bytes([byte]))


def say(data):
    return lambda peer, request: peer.sendall(data)


def test_reply_in_pieces_and_any_parameter_name(path, serve):
    serve(echo)
    params = {"method": "é}", "self": {"a": {}}}
    with Client(path) as client:
        assert client.call("echo", **params) == params


def test_error_has_its_code_and_message(path, serve):
    serve(say(b'{"id": 1, "error": {"code": -19, "message": "No such device: d"}}'))
    with Client(path) as client, pytest.raises(RpcError) as caught:
        client.call("bdev_get_bdevs")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.method, error.code, error.message) == ("bdev_get_bdevs", -19, "No such device: d")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "hung up"),
        (b'{"id": 1, "result": {}', "hung up"),
        (b"HTTP/1.1 400 Bad Request\r\n", "JSON-RPC"),
        (b'{"QMP": {}}', "JSON-RPC"),
        (b'{"id": 2, "result": true}', "JSON-RPC"),
        (b'{"id": 1, "error": "no"}', "JSON-RPC"),
    ],
)
def test_unusable_answer(path, serve, data, cause):
    serve(say(data))
    with Client(path) as client, pytest.raises(TransportError, match=cause):
        client.call("anything")


def test_late_answer_is_not_taken_for_the_next(path, serve):
    gave_up = threading.Event()

    def late(peer, request):
        gave_up.wait(DEADLINE)
        echo(peer, request)

    serve(late, echo)
    with Client(path, timeout=0.05) as client:
        with pytest.raises(TransportError, match="may still take effect"):
            client.call("echo", number=1)
        gave_up.set()
        client.timeout = DEADLINE
        assert client.call("echo", number=2) == {"number": 2}


def test_no_daemon(path):
    with pytest.raises(TransportError, match=f"{path}.*start ringwayd"):
        Client(path).call("anything")
    socket.create_server(str(path), family=socket.AF_UNIX).close()
    with pytest.raises(TransportError, match="nothing listens"):
        Client(path).call("anything")


def test_default_path(monkeypatch, tmp_path):
    monkeypatch.setattr("ringway.connection.SERVICE_SOCKET", str(tmp_path / "no-service/rpc.sock"))
    monkeypatch.delenv("RINGWAY_SOCKET", raising=False)
    assert Client().path == "/var/tmp/spdk.sock"
    monkeypatch.setenv("RINGWAY_SOCKET", "from-environment")
    assert (Client().path, Client("given").path) == ("from-environment", "given")


def test_import_needs_the_standard_library_alone():
    subprocess.run([sys.executable, "-S", "-c", "import ringway"], cwd=ROOT / "python", check=True)
