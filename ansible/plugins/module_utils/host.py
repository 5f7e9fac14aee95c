"""What the modules share: the `ringway` command, and the files that they own."""

import os
import shutil
import socket
import struct
import tempfile
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule

RPC_SOCKET = Path("/run/ringway/rpc.sock")
USER = "ringway"
HEADER = "# Managed by Ansible (ringway.fleet).\n"


class DiscreetModule(AnsibleModule):
    """Repeats its arguments neither to the journal nor to the controller.

    no_log would blank out every name and number of the document in the diff too.
    """

    def log(self, msg: str, log_args: Any = None) -> None:
        pass

    def exit_json(self, **result: Any) -> Any:
        super().exit_json(**result, invocation={})

    def fail_json(self, msg: str, **result: Any) -> Any:
        super().fail_json(msg, **result, invocation={})


def daemon_pid() -> int | None:
    """Who listens on the RPC socket: None for nobody, and 0 for one outside this container."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(str(RPC_SOCKET))
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return int(struct.unpack("3i", peer)[0])


def find_program(name: str) -> str | None:
    """Looks where `make install` and the .deb put programs, whatever sudo has left of PATH."""
    return shutil.which(name, path="/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")


def run(module: AnsibleModule, *command: str, data: str | None = None) -> tuple[int, str, str]:
    """Returns the exit status, the output and the complaint."""
    if not (program := find_program(command[0])):
        module.fail_json(msg=f"{command[0]} is not installed on this host")
    status, out, err = module.run_command(
        [program, *command[1:]], data=data, expand_user_and_vars=False
    )
    return status, out, err.strip().removeprefix("Error: ")


def must_run(module: AnsibleModule, *command: str) -> str:
    status, out, err = run(module, *command)
    if status:
        module.fail_json(msg=err or f"`{' '.join(command)}` exited with status {status}")
    return out


def ringway(*arguments: str) -> tuple[str, ...]:
    return ("ringway", "--socket", str(RPC_SOCKET), *arguments)


class ManagedFile:
    """A file that is to have a header and these lines. One that `is_shared` only gains them."""

    def __init__(self, path: str, lines: list[str], is_shared: bool = False) -> None:
        self.path = Path(path)
        self.before = os.fsdecode(self.path.read_bytes()) if self.path.exists() else ""
        self.after = HEADER + "".join(f"{line}\n" for line in lines)
        if is_shared:
            present = {line.strip() for line in self.before.splitlines()}
            added = "".join(f"{line}\n" for line in lines if line not in present)
            is_cut_short = bool(added) and self.before[-1:] not in ("", "\n")
            self.after = self.before + "\n" * is_cut_short + added

    @property
    def changed(self) -> bool:
        return self.before != self.after

    def diff(self) -> dict[str, str]:
        headers = {"before_header": str(self.path), "after_header": str(self.path)}
        texts = {"before": self.before, "after": self.after}
        return {
            key: text.encode(errors="replace").decode() for key, text in texts.items()
        } | headers

    def write(self, module: AnsibleModule) -> None:
        if module.check_mode or not self.changed:
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self.path.parent, delete=False) as draft:
            draft.write(os.fsencode(self.after))
            draft.flush()
            os.fchmod(draft.fileno(), 0o644)
            os.fsync(draft.fileno())
        os.replace(draft.name, self.path)
