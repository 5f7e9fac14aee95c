"""JSON-RPC 2.0 calls over a Unix socket."""

import errno
import json
import os
import socket
import stat
import struct
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ringway.errors import RpcError, TransportError

SERVICE_SOCKET = "/run/ringway/rpc.sock"
MONITOR_SOCKET = "/run/ringway/monitor.sock"
DEFAULT_SOCKET = "/var/tmp/spdk.sock"
DEFAULT_TIMEOUT = 60.0
SOCKET_VARIABLE = "RINGWAY_SOCKET"

_CONNECT_ADVICE = {
    errno.ENOENT: "start ringwayd, or name the socket that its -r flag sets",
    errno.ECONNREFUSED: "nothing listens there; start ringwayd",
    errno.EACCES: "run as the daemon's user, or as a member of its --rpc-group "
    "(to watch only, of its --monitor-group)",
}


class Peer(NamedTuple):
    """The process that listens on a socket. `pid` is 0 if it is in another PID namespace."""

    pid: int
    uid: int
    gid: int


def _default_socket() -> str:
    """The service's socket if that is there, or may be there behind a closed folder.

    A user who may use only its read-only socket gets that.
    """
    if os.access(MONITOR_SOCKET, os.W_OK) and not os.access(SERVICE_SOCKET, os.W_OK):
        return MONITOR_SOCKET
    try:
        os.stat(SERVICE_SOCKET)
    except PermissionError:
        return DEFAULT_SOCKET if os.path.exists(DEFAULT_SOCKET) else SERVICE_SOCKET
    except OSError:
        has_service = os.path.isdir(os.path.dirname(SERVICE_SOCKET))
        if not has_service or os.path.exists(DEFAULT_SOCKET):
            return DEFAULT_SOCKET
    return SERVICE_SOCKET


def _peer_of(sock: socket.socket) -> Peer:
    layout = struct.Struct("iII")
    return Peer(*layout.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)))


class Connection:
    """Connects at the first call, and again after a failure. Threads may share it."""

    def __init__(
        self, path: str | os.PathLike[str] | None = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        """`timeout` is seconds a call.

        `path` defaults to $RINGWAY_SOCKET, then the service's socket, then SPDK's.
        """
        if path is None:
            path = os.environ.get(SOCKET_VARIABLE) or None
        self._is_named = path is not None
        self.path = _default_socket() if path is None else os.fspath(path)
        self.timeout = timeout
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()
        self._last_id = 0
        self._piece_bytes = 1 << 20

    def call(self, method: str, /, **params: Any) -> Any:
        """Return the method's result, or raise RpcError or TransportError."""
        with self._lock:
            self._last_id += 1
            request: dict[str, Any] = {"jsonrpc": "2.0", "id": self._last_id, "method": method}
            if params:
                request["params"] = params
            try:
                reply = self._exchange(request)
            except BaseException:
                # A late answer must not be taken for the next call's.
                self.close()
                raise
            if reply.get("id") is None:
                # The daemon could not read the request, and hangs up after saying so.
                self.close()
        if "error" in reply:
            error = reply["error"]
            data = error["data"] if isinstance(error.get("data"), dict) else None
            raise RpcError(method, error["code"], error["message"], data)
        return reply["result"]

    def peer(self) -> Peer:
        """Who the daemon is, as the kernel tells it."""
        with self._lock:
            try:
                return _peer_of(self._connect())
            except BaseException:
                self.close()
                raise

    def _hand_over(self, method: str, /, **params: object) -> socket.socket:
        """Call a method on a new connection, which then speaks another protocol, and return it."""
        other = Connection(self.path, self.timeout)
        other._is_named, other._piece_bytes = self._is_named, 1
        try:
            other.call(method, **params)
            sock, other._socket = other._socket, None
        finally:
            other.close()
        assert sock
        try:
            sock.recv(len(b"\n"))
        except OSError as error:
            sock.close()
            raise TransportError(f"{self.path} hung up after {method}") from error
        return sock

    def close(self) -> None:
        """Hang up. A later call connects again."""
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _invoke(self, method: str, /, **params: object) -> Any:
        """Call a method with the parameters that are not None."""
        given = {name: _as_json(value) for name, value in params.items() if value is not None}
        return self.call(method, **given)

    def _exchange(self, request: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps(request, allow_nan=False).encode()
        deadline = None if self.timeout is None else time.monotonic() + self.timeout
        sock = self._connect()
        try:
            _send(sock, text, deadline)
            reply = _receive(sock, deadline, self._piece_bytes)
        except TimeoutError:
            raise TransportError(
                f"{self.path} gave no answer to {request['method']} in {self.timeout:g} s; "
                "the call may still take effect, so check before repeating it"
            ) from None
        except (OSError, EOFError) as error:
            raise TransportError(
                f"{self.path} hung up before answering {request['method']}; see the daemon's log"
            ) from error
        if not _answers(reply, request["id"]):
            raise TransportError(
                f"{self.path} did not answer in JSON-RPC; is it the socket that ringwayd's -r sets?"
            )
        return dict(reply)

    def _connect(self) -> socket.socket:
        if self._socket is not None and _is_stale(self._socket):
            self.close()
        if self._socket is None:
            # The service may have started since. Once it was found, no other daemon will do.
            if not self._is_named and (found := _default_socket()) != DEFAULT_SOCKET:
                self.path = found
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.settimeout(self.timeout)
            try:
                self._socket.connect(self.path)
            except OSError as error:
                advice = _CONNECT_ADVICE.get(error.errno or 0, "check the socket's path")
                raise TransportError(
                    f"cannot connect to {self.path}: {error.strerror or error}; {advice}"
                ) from error
            if not self._is_named and self.path == DEFAULT_SOCKET:
                self._check_owner(_peer_of(self._socket))
        return self._socket

    def _check_owner(self, peer: Peer) -> None:
        """Any user can listen in /var/tmp, and would get our secrets and feed us answers."""
        if peer.uid in (0, os.geteuid()) or str(peer.uid) == os.environ.get("SUDO_UID"):
            return
        with suppress(OSError):
            # As --rpc-group leaves it. Only a member can give a file to a group.
            status = os.lstat(self.path)
            if stat.S_IMODE(status.st_mode) == 0o660 and status.st_gid in (
                os.getegid(),
                *os.getgroups(),
            ):
                return
        raise TransportError(
            f"{self.path} belongs to user {peer.uid}, and anyone can make a socket there; "
            f"if that is your daemon, name it with -s or ${SOCKET_VARIABLE}"
        )


def _as_json(value: object) -> object:
    """Turn any path, mapping or sequence into the kind that the json module writes."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(value)
    return value


def _is_stale(sock: socket.socket) -> bool:
    """Tell whether the daemon hung up since the last call, as it does when it restarts."""
    sock.setblocking(False)
    try:
        while sock.recv(4096):
            pass
    except BlockingIOError:
        return False
    except OSError:
        pass
    return True


def _limit(sock: socket.socket, deadline: float | None) -> None:
    left = None if deadline is None else deadline - time.monotonic()
    if left is not None and left <= 0:
        raise TimeoutError
    sock.settimeout(left)


def _send(sock: socket.socket, text: bytes, deadline: float | None) -> None:
    _limit(sock, deadline)
    try:
        sock.sendall(text)
    except (BrokenPipeError, ConnectionResetError):
        # The daemon refuses an oversized request before its end. Its reason is there to read.
        return


def _receive(sock: socket.socket, deadline: float | None, piece_bytes: int) -> Any:
    """Read one JSON object, which has no terminator. Return None for anything else."""
    text = bytearray()
    while True:
        _limit(sock, deadline)
        piece = sock.recv(piece_bytes)
        if not piece:
            raise EOFError
        text += piece
        if bytes(text[:64]).lstrip()[:1] not in (b"", b"{"):
            return None
        if piece.rstrip().endswith(b"}"):
            try:
                return json.loads(text)
            except ValueError:
                continue


def _answers(reply: Any, request_id: int) -> bool:
    if not isinstance(reply, dict):
        return False
    if "error" in reply:
        error = reply["error"]
        well_formed = isinstance(error, dict) and {"code", "message"} <= error.keys()
        return well_formed and reply.get("id") in (request_id, None)
    return "result" in reply and reply.get("id") == request_id
