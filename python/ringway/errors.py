"""The exceptions that a call can raise."""


class RingwayError(Exception):
    """The base of every error that this package raises."""


class TransportError(RingwayError):
    """The daemon could not be reached, or gave no usable answer."""


class RpcError(RingwayError):
    """The daemon refused a call. `code` is a negative errno or a JSON-RPC error code."""

    def __init__(self, method: str, code: int, message: str) -> None:
        super().__init__(method, code, message)
        self.method = method
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.method}: {self.message} (code {self.code})"
