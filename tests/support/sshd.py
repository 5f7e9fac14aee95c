"""An sshd of the test's own on loopback, behind a relay that can cut the link."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from ringway_vm import host
from support.nbd_servers import Relay, free_port
from support.waiting import wait_until


class Sshd:
    """`command` is an ssh that reaches it as the host `far`, as the user who runs the tests."""

    def __init__(self):
        self.dir = folder = Path(tempfile.mkdtemp(prefix="rw-ssh-", dir="/tmp"))
        self._address, self._front = ("127.0.0.1", free_port()), ("127.0.0.1", free_port())
        for key in "host", "user":
            subprocess.run(["ssh-keygen", "-qted25519", "-N", "", "-f", folder / key], check=True)
        (folder / "known").write_text(f"far {(folder / 'host.pub').read_text()}")
        (folder / "server").write_text(
            f"ListenAddress 127.0.0.1:{self._address[1]}\nHostKey {folder}/host\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPermitUserRC no\n"
            "AuthenticationMethods publickey\nAllowStreamLocalForwarding local\n"
        )
        (folder / "client").write_text(
            f"Host far\nHostName 127.0.0.1\nPort {self._front[1]}\nUser {getpass.getuser()}\n"
            f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"HostKeyAlias far\nUserKnownHostsFile {folder}/known\n"
            "KexAlgorithms curve25519-sha256\n"
        )
        self.command = f"ssh -F {folder}/client"
        if os.geteuid() == 0:
            # Its service makes this, and it does not start without.
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        command = [host.find_program("sshd"), "-D", "-f", folder / "server", "-E", folder / "log"]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        wait_until(self._listens, "sshd to listen")
        self.relay = None
        self.restore()

    def _listens(self):
        assert self._process.poll() is None, (self.dir / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(self._address) == 0

    def cut(self):
        """End all connections, and refuse new ones."""
        if self.relay:
            self.relay.close()
        self.relay = None

    def restore(self):
        self.relay = self.relay or Relay(self._front, self._address)

    def close(self):
        self.cut()
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self.dir)
