"""JSON-RPC 2.0 on the socket: framing, batches, limits and badly behaved clients."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from ringway import Client
from support.memory import MIB
from support.rig import INVALID_PARAMS
from support.waiting import DEADLINE, wait_until

PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND = -32700, -32600, -32601


def request(method="bdev_get_bdevs", request_id=1, **params):
    call = {"jsonrpc": "2.0", "method": method, "params": params}
    return call if request_id is None else call | {"id": request_id}


def creation(name, request_id=1):
    return request("bdev_null_create", request_id, name=name, num_blocks=8, block_size=512)


class Wire(socket.socket):
    """A client that sends whatever it is told to."""

    def __init__(self, path):
        super().__init__(socket.AF_UNIX)
        self.connect(str(path))
        self.settimeout(DEADLINE)
        self._text = ""

    def put(self, message):
        # The daemon may hang up on a request that is over a limit.
        with suppress(ConnectionError):
            self.sendall(message if isinstance(message, bytes) else json.dumps(message).encode())

    def get(self):
        while True:
            with suppress(ValueError):
                reply, end = json.JSONDecoder().raw_decode(self._text)
                self._text = self._text[end:].lstrip()
                return reply
            piece = self.recv(MIB)
            assert piece, "the daemon hung up"
            self._text = (self._text + piece.decode()).lstrip()

    def ask(self, message):
        self.put(message)
        return self.get()


@pytest.fixture
def dial(rig):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(Wire(rig.daemon.rpc_socket))


@pytest.mark.parametrize("request_id", [0, -5, 1 << 53, "text", '}"{\\'])
def test_reply_repeats_the_id(dial, request_id):
    reply = dial().ask(request(request_id=request_id))
    assert reply == {"jsonrpc": "2.0", "id": request_id, "result": []}


def test_request_in_single_bytes(rig, dial):
    wire = dial()
    text = json.dumps(creation("d", 'é"}]\\'), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    for byte in text.encode():
        assert rig.bdev_names() == []
        wire.put(bytes([byte]))
    assert wire.get() == {"jsonrpc": "2.0", "id": 'é"}]\\', "result": "d"}


def test_requests_back_to_back_are_answered_in_order(dial):
    wire = dial()
    wire.put(
        b"".join(json.dumps(creation(f"d{n}", n)).encode() + b"\n" * (n % 2) for n in range(50))
    )
    wire.shutdown(socket.SHUT_WR)
    assert [wire.get()["result"] for _ in range(50)] == [f"d{n}" for n in range(50)]


def test_notification_is_run_and_not_answered(dial):
    wire = dial()
    wire.put(creation("a", None))
    wire.put([creation("b", None), request("no_such_method", None)])
    reply = wire.ask(request(request_id=7))
    assert (reply["id"], [bdev["name"] for bdev in reply["result"]]) == (7, ["a", "b"])


def test_batch_answers_each_call(dial):
    batch = [creation("a", 1), creation("a", 2), creation("b", None), 5, request("nope", 3)]
    replies = {reply["id"]: reply for reply in dial().ask(batch)}
    assert replies.pop(1)["result"] == "a"
    codes = {request_id: reply["error"]["code"] for request_id, reply in replies.items()}
    assert codes == {2: -17, None: INVALID_REQUEST, 3: METHOD_NOT_FOUND}


@pytest.mark.parametrize(
    "text",
    [
        b"{'method': 1}",
        b'{"id": 1,}',
        b'{"id": 1]',
        b'{"id": NaN}',
        b'{"method": "\xff"}',
        b'{"method": "a\0"}',
        b'{"id": 1, "id": 2}',
        b"GET / HTTP/1.1\r\n\r\n",
        b"}",
    ],
)
def test_bad_json(dial, text):
    reply = dial().ask(text)
    assert (reply["id"], reply["error"]["code"]) == (None, PARSE_ERROR)


@pytest.mark.parametrize(
    "message",
    [[], {"id": 1}, request() | {"method": 5}, request() | {"jsonrpc": "1.0"}, request("x", [1])],
    ids=["empty batch", "no method", "method not text", "old version", "id is a list"],
)
def test_json_that_is_no_request(dial, message):
    assert dial().ask(message)["error"]["code"] == INVALID_REQUEST


def test_parameters_must_be_named(dial):
    reply = dial().ask(request() | {"params": ["disk"]})
    assert reply["error"]["code"] in (INVALID_PARAMS, INVALID_REQUEST)
    assert "params" in reply["error"]["message"]


def test_unknown_method_is_named_and_the_connection_lives(dial):
    wire = dial()
    error = wire.ask(request("bdev_frobnicate"))["error"]
    assert error["code"] == METHOD_NOT_FOUND
    assert "bdev_frobnicate" in error["message"]
    assert wire.ask(request())["result"] == []


def test_limit_of_16_mib(rig, dial):
    def padded(size):
        return json.dumps(creation(f"d{size}")).encode()[:-1].ljust(size - 1) + b"}"

    assert dial().ask(padded(16 * MIB))["result"] == f"d{16 * MIB}"
    # The second never ends, so it is refused without waiting for its end.
    for text in (padded(16 * MIB + 1), b'{"id": "' + b"x" * 17 * MIB):
        assert "16 MiB" in dial().ask(text)["error"]["message"]
    assert len(rig.bdev_names()) == 1


def test_limit_of_64_levels(dial):
    def nested(depth):
        lists = b"[" * (depth - 2) + b"]" * (depth - 2)
        return json.dumps(request(name="@")).encode().replace(b'"@"', lists)

    assert dial().ask(nested(64))["error"]["code"] == INVALID_PARAMS
    for text in (nested(65), b"[" * 65, b'{"a":' * 100_000):
        error = dial().ask(text)["error"]
        assert error["code"] in (PARSE_ERROR, INVALID_REQUEST)
        assert "64" in error["message"]
    assert dial().ask(request(request_id="[" * 100))["result"] == []


def test_clients_at_once(rig):
    def work(number):
        with Client(rig.daemon.rpc_socket) as client:
            for _ in range(20):
                assert client.bdev_null_create(f"d{number}", 8, 512) == f"d{number}"
                client.bdev_null_delete(f"d{number}")
            return client.bdev_null_create(f"d{number}", 8, 512)

    with ThreadPoolExecutor(16) as pool:
        assert sorted(pool.map(work, range(16))) == sorted(rig.bdev_names())


def test_stuck_clients_hold_no_one_up(rig, dial):
    silent, halfway, deaf = dial(), dial(), dial()
    text = json.dumps(creation("late")).encode()
    halfway.put(text[:30])
    # Far more replies than the socket holds.
    deaf.put(json.dumps(request("rpc_get_methods")).encode() * 1000)
    rig.settle()
    assert halfway.ask(text[30:])["result"] == "late"
    assert "result" in silent.ask(request())
    assert all("result" in deaf.get() for _ in range(1000))


def test_clients_that_leave_early_leak_nothing(rig, dial):
    rig.bdev_names()
    before = rig.daemon.descriptors()
    for text in [b"", json.dumps(creation("cut")).encode()[:-1], request("rpc_get_methods")] * 50:
        with dial() as wire:
            wire.put(text)
    assert dial().ask(request())["result"] == []
    wait_until(lambda: rig.daemon.descriptors() <= before + 1, "descriptors to be closed")


def test_waiting_for_a_bdev_holds_no_one_up(rig, dial):
    wire = dial()
    wire.put(request(name="late", timeout=60_000))
    rig.settle()
    rig.bdev("late")
    assert wire.get()["result"][0]["name"] == "late"
    assert wire.ask(request(name="never", timeout=20))["error"]["code"] == -19
