"""The client that programs use."""

from typing import TypeVar

from ringway.connection import Connection

_Self = TypeVar("_Self", bound="Client")


class Client(Connection):
    """A connection to ringwayd. `call` reaches any method."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
