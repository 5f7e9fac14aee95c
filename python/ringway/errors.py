"""The exceptions that a call can raise."""

import errno
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

METHOD_NOT_FOUND = -32601

_T = TypeVar("_T")

# What the daemon's messages advise, in the words of the `ringway` command.
_VERBS = {
    "bdev_examine": "`ringway store open`",
    "bdev_get_bdevs": "`ringway bdev list`",
    "bdev_luks_create": "`ringway bdev create luks`",
    "bdev_luks_set_key": "`ringway luks set`",
    "bdev_lvol_close_lvstore": "`ringway store close`",
    "bdev_lvol_get_lvstores": "`ringway store list`",
    "bdev_lvol_get_transits": "`ringway volume transits`",
    "bdev_nvme_get_controllers": "`ringway bdev list`",
    "bdev_raid_get_bdevs": "`ringway raid list`",
    "job_get_jobs": "`ringway job list`",
    "state_forget": "`ringway bdev delete` or `ringway disk delete`",
    "state_get_missing": "`ringway doctor`",
    "vhost_get_controllers": "`ringway disk list`",
}


def in_verbs(text: str) -> str:
    """The daemon's text, with a verb in place of each RPC method that has one."""
    return re.sub(r"(?<= )[a-z]+_[a-z_]+\b", lambda word: _VERBS.get(word[0], word[0]), text)


class RingwayError(Exception):
    """The base of every error that this package raises."""

    #: The call was not simply refused: it has taken effect, or may yet do so.
    may_take_effect = False

    def explained(self) -> str:
        """The message for a user of the command's verbs, who has called no RPC method."""
        return str(self)


class TransportError(RingwayError):
    """The daemon could not be reached, or gave no usable answer."""

    may_take_effect = True


class RpcError(RingwayError):
    """The daemon refused a call. `code` is a negative errno or a JSON-RPC error code.

    `data` is the error's own, and is empty from a server that sends none. Go by `reason`, which is
    stable, and never by `message`. `object` has the kind and the name of what it is about.
    """

    def __init__(
        self, method: str, code: int, message: str, data: dict[str, Any] | None = None
    ) -> None:
        super().__init__(method, code, message)
        self.method = method
        self.code = code
        self.message = message
        self.data = data or {}
        self.reason: str | None = self.data.get("reason")
        self.remedy: str | None = self.data.get("remedy")
        self.object: dict[str, str] | None = self.data.get("object")
        self.may_take_effect = self.reason in ("hung", "unsaved")

    def __str__(self) -> str:
        return f"{self.method}: {self.message} (code {self.code})"

    def explained(self) -> str:
        if self.code == METHOD_NOT_FOUND:
            return f"the daemon has no method {self.method}; is it SPDK, or an older ringwayd?"
        return in_verbs(self.message)


class RefusedError(RingwayError):
    """What was asked for is wrong or unsafe. `problems` has a line for each reason."""

    SHOWN = 20

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        more = len(self.problems) - self.SHOWN
        return "\n".join([*self.problems[: self.SHOWN], *[f"and {more} more"] * (more > 0)])


def if_offered(method: Callable[[], _T]) -> _T | None:
    """None from a daemon without the method: after an upgrade, the old one runs until a restart."""
    try:
        return method()
    except RpcError as error:
        if error.code != METHOD_NOT_FOUND:
            raise
        return None


@contextmanager
def unless_absent() -> Iterator[None]:
    """Leaves the block quietly if a call is about an object that the daemon does not have."""
    try:
        yield
    except RpcError as error:
        if error.code != -errno.ENODEV:
            raise
