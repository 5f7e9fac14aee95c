"""Which of libvirt's domains name a disk. The daemon knows nothing of a VM that is shut off.

It asks through virsh, read-only: that comes with libvirt, and the Python binding does not.
"""

import os
import secrets
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal
from xml.parsers.expat import ExpatError

from ringway.errors import RefusedError

URI_VARIABLE = "LIBVIRT_DEFAULT_URI"
SYSTEM_SOCKETS = Path("/run/libvirt")
SYSTEM_DEFINITIONS = Path("/etc/libvirt/qemu")
# libvirt may be started by the question, and then probes every QEMU first.
TIMEOUT_SECONDS = 120
ATTEMPTS = 3
# They are one argument of virsh, and Linux takes 128 KiB.
COMMANDS_PER_RUN = 500

State = Literal["running", "saved", "defined"]
# From the strongest bond to the weakest: which domains to list, and how to get their XML.
_VIEWS: dict[State, tuple[str, str]] = {
    "running": ("", "dumpxml"),
    "saved": ("--all --with-managed-save", "managedsave-dumpxml"),
    "defined": ("--all --persistent", "dumpxml --inactive"),
}


@dataclass(frozen=True)
class Mention:
    """A domain has a socket: as it runs, in its saved memory, or in its definition."""

    domain: str
    state: State
    socket: str

    def __str__(self) -> str:
        return f"libvirt's {self.state} domain '{self.domain}'"

    @property
    def remedy(self) -> str:
        return {
            "running": "detach it with `ringway detach`",
            "saved": "start the domain and detach it with `ringway detach`",
            "defined": "detach it with `ringway detach` or undefine the domain",
        }[self.state]


def _uris() -> list[str]:
    """A libvirt on another host has that host's sockets, and so does not count."""
    chosen = os.environ.get(URI_VARIABLE, "")
    if ":///" in chosen:
        return [chosen]
    config = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    signs = {
        "qemu:///system": [(SYSTEM_SOCKETS, "*-sock*"), (SYSTEM_DEFINITIONS, "*.xml")],
        "qemu:///session": [(config / "libvirt/qemu", "*.xml")],
    }
    return [uri for uri, places in signs.items() if any(_has(*place) for place in places)]


def _has(folder: Path, pattern: str) -> bool:
    return os.path.isdir(folder) and any(folder.glob(pattern))


def _cannot_tell(uri: str, cause: str) -> RefusedError:
    return RefusedError(f"libvirt at {uri} does not tell which disks its domains have: {cause}")


def _virsh(uri: str, commands: Sequence[str]) -> tuple[list[str], str]:
    """What each command printed, and the first complaint."""
    mark = secrets.token_hex(8)
    script = "".join(f"{command}; echo {mark}; " for command in commands).removesuffix("; ")
    try:
        done = subprocess.run(
            ["virsh", "--quiet", "--readonly", f"--connect={uri}", script],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise _cannot_tell(uri, f"it gave no answer in {TIMEOUT_SECONDS} s") from None
    errors = [line.removeprefix("error: ") for line in done.stderr.splitlines() if line.strip()]
    answers = [answer.strip() for answer in done.stdout.split(mark)[:-1]]
    if len(answers) != len(commands):
        raise _cannot_tell(uri, ": ".join(errors[:2]) or f"virsh ended with {done.returncode}")
    return answers, ": ".join(errors[:2])


def _descriptions(uri: str) -> list[tuple[State, str, str]]:
    """Each domain's state, UUID and XML. One that goes meanwhile makes it start again."""
    for _ in range(ATTEMPTS):
        lists, complaint = _virsh(uri, [f"list --uuid {flags}" for flags, _ in _VIEWS.values()])
        if complaint:
            continue
        wanted = [(s, uuid) for s, text in zip(_VIEWS, lists, strict=True) for uuid in text.split()]
        commands = [f"{_VIEWS[state][1]} {uuid}" for state, uuid in wanted]
        texts: list[str] = []
        for start in range(0, len(commands), COMMANDS_PER_RUN):
            answers, trouble = _virsh(uri, commands[start : start + COMMANDS_PER_RUN])
            texts, complaint = texts + answers, complaint or trouble
        if all(texts):
            return [(*domain, text) for domain, text in zip(wanted, texts, strict=True)]
    raise _cannot_tell(uri, complaint)


def _mentions(uri: str) -> Iterator[Mention]:
    from ringway.vm.definition import Definition  # noqa: PLC0415

    for state, uuid, text in _descriptions(uri):
        try:
            definition = Definition(text)
        except (ExpatError, UnicodeError) as error:
            cause = f"the XML of {uuid} is broken ({error}); fix it with `virsh edit`"
            raise _cannot_tell(uri, cause) from error
        yield from (Mention(definition.name(), state, path) for path in definition.sockets())


class Census:
    """Asks libvirt once, at the first question. Raises RefusedError if it is there and fails."""

    @cached_property
    def _by_file_name(self) -> dict[str, list[Mention]]:
        found = defaultdict(list)
        for uri in _uris() if shutil.which("virsh") else []:
            for mention in _mentions(uri):
                found[os.path.basename(os.path.realpath(mention.socket))].append(mention)
        return dict(found)

    def of(self, socket: str) -> list[Mention]:
        """Running domains come first, then saved ones. A bare name matches in every folder."""
        return [
            mention
            for mention in self._by_file_name.get(os.path.basename(socket), [])
            if "/" not in socket or os.path.realpath(mention.socket) == os.path.realpath(socket)
        ]
