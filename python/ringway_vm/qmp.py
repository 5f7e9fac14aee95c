"""A client of QEMU's machine protocol."""

import json
import time
from typing import Any

from .channel import Channel
from .errors import DeadlineError, GuestError

_REPLY_TIMEOUT_S = 60


class Qmp:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._events: list[dict[str, Any]] = []
        self._last_id = 0

    def call(self, command: str, /, **arguments: Any) -> Any:
        """Returns a command's result. Pass a name with a dash as **{"a-name": value}."""
        if self._last_id == 0:
            self._execute("qmp_capabilities", {})
        return self._execute(command, arguments)

    def wait_event(self, name: str, timeout: float = 60) -> dict[str, Any]:
        """Returns the data of the oldest such event. Events are kept from the first call on."""
        deadline = time.monotonic() + timeout
        while True:
            for event in self._events:
                if event["event"] == name:
                    self._events.remove(event)
                    return dict(event.get("data", {}))
            self._receive(deadline, f"the event {name}")

    def _execute(self, command: str, arguments: dict[str, Any]) -> Any:
        self._last_id += 1
        self._channel.send(
            json.dumps({"execute": command, "arguments": arguments, "id": self._last_id})
        )
        deadline = time.monotonic() + _REPLY_TIMEOUT_S
        while (reply := self._receive(deadline, f"a reply to {command}")).get(
            "id"
        ) != self._last_id:
            pass
        if "error" in reply:
            raise GuestError(f"QEMU refused {command}: {reply['error']['desc']}")
        return reply["return"]

    def _receive(self, deadline: float, awaited: str) -> dict[str, Any]:
        line = self._channel.receive(deadline)
        if line is None:
            raise DeadlineError(f"QEMU did not send {awaited} in time")
        message: dict[str, Any] = json.loads(line)
        if "event" in message:
            self._events.append(message)
        return message
