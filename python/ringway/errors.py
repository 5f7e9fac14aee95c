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


class RefusedError(RingwayError):
    """What was asked for is wrong or unsafe. `problems` has a line for each reason."""

    SHOWN = 20

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        more = len(self.problems) - self.SHOWN
        return "\n".join([*self.problems[: self.SHOWN], *[f"and {more} more"] * (more > 0)])
