"""Serves metrics over HTTP."""

import socket
import socketserver
import sys
import threading
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from ringway.errors import RingwayError

CONNECTIONS_MAX = 32
TIMEOUT_SECONDS = 10


class _Handler(MetricsHandler):
    timeout = TIMEOUT_SECONDS

    def do_GET(self) -> None:  # noqa: N802
        if self.path.partition("?")[0] == "/metrics":
            super().do_GET()
        else:
            self.send_error(HTTPStatus.NOT_FOUND, explain="The metrics are at /metrics")


class MetricsServer(socketserver.ThreadingTCPServer):
    """Hangs up on connections past CONNECTIONS_MAX, and on one that stays silent."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = CONNECTIONS_MAX

    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        self._places = threading.BoundedSemaphore(CONNECTIONS_MAX)
        try:
            self.address_family, *_, address = socket.getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )[0]
            super().__init__(address, _Handler.factory(registry))  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise RingwayError(
                f"cannot listen on port {port} of {host}: {cause}; choose another with --listen"
            ) from error

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)
