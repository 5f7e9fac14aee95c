"""Lines of text to and from QEMU, with deadlines."""

import socket
import time
from collections.abc import Callable

from .errors import GuestError

_HEALTH_INTERVAL_S = 0.25


class Channel:
    """One end of a socket pair. QEMU inherits the other, `remote`. For one thread at a time."""

    def __init__(
        self, check_health: Callable[[], None], connected: socket.socket | None = None
    ) -> None:
        """`check_health` runs during a wait, and raises if no line can come any more.

        `connected` takes the pair's place, for a QEMU that another program has started.
        """
        self._socket, self.remote = (connected, connected) if connected else socket.socketpair()
        self._check_health = check_health
        self._received = bytearray()

    def close(self) -> None:
        self._socket.close()
        self.remote.close()

    def send(self, line: str) -> None:
        self._socket.settimeout(60)
        try:
            self._socket.sendall(line.encode() + b"\n")
        except OSError as error:
            self._check_health()
            raise GuestError(f"QEMU takes no input: {error}") from error

    def receive(self, deadline: float) -> str | None:
        """Returns the next line, or None once time.monotonic() has passed the deadline."""
        while (end := self._received.find(b"\n")) < 0:
            if data := self._read(max(0, min(deadline - time.monotonic(), _HEALTH_INTERVAL_S))):
                self._received += data
                continue
            self._check_health()
            if time.monotonic() >= deadline:
                return None
        line = self._received[:end].decode()
        del self._received[: end + 1]
        return line

    def _read(self, timeout: float) -> bytes:
        self._socket.settimeout(timeout)
        try:
            if data := self._socket.recv(1 << 20):
                return data
        except (TimeoutError, BlockingIOError):
            return b""
        except ConnectionResetError:
            pass
        time.sleep(0.01)  # QEMU is exiting, which the health check is about to see.
        return b""
