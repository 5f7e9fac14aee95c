"""Control ringwayd through its JSON-RPC socket. Importing this needs the standard library alone."""

from ringway.client import Client
from ringway.errors import RingwayError, RpcError, TransportError

__all__ = ["Client", "RingwayError", "RpcError", "TransportError"]
