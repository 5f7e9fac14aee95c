"""NBD servers of the tests' own, and a relay that can lose a connection in the worst way."""

import socket
import subprocess
import threading
from contextlib import suppress

from support.waiting import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    """nbdkit or qemu-nbd, on a Unix socket in `folder`, or with `tcp` on loopback."""

    def __init__(self, folder, tcp=False):
        self.path, self.pid_file = folder / "nbd.sock", folder / "nbd.pid"
        self.port = free_port() if tcp else None
        self.uri = f"nbd://127.0.0.1:{self.port}/" if tcp else f"nbd+unix:///?socket={self.path}"
        self.process = None

    def nbdkit(self, *args):
        where = ["-i", "127.0.0.1", "-p", self.port] if self.port else ["-U", self.path]
        return self._start("nbdkit", "-f", "--exit-with-parent", "-P", self.pid_file, *where, *args)

    def qemu_nbd(self, *args):
        where = ["-b", "127.0.0.1", "-p", self.port] if self.port else ["-k", self.path]
        return self._start("qemu-nbd", "-t", f"--pid-file={self.pid_file}", *where, *args)

    def _start(self, *command):
        self.kill()
        self.process = subprocess.Popen([str(word) for word in command], stdin=subprocess.DEVNULL)
        wait_until(lambda: self.pid_file.exists() or self.process.poll(), "the server to listen")
        assert self.process.poll() is None
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None
        self.path.unlink(missing_ok=True)
        self.pid_file.unlink(missing_ok=True)


class Relay:
    """Passes connections on from one socket to another. Each is a path, or a host and a port."""

    def __init__(self, path, target):
        self.uri = f"nbd+unix:///?socket={path}"
        self.kept = b""
        self._family = socket.AF_INET if isinstance(path, tuple) else socket.AF_UNIX
        if self._family == socket.AF_UNIX:
            path, target = str(path), str(target)
        self._target, self._keeping = target, None
        self._pairs, self._delivering = [], threading.Lock()
        self._listener = socket.create_server(path, family=self._family)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.socket(self._family)
                for end in (client, server) if self._family == socket.AF_INET else ():
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._pairs.append((client, server))
                server.connect(self._target)
                for ends in (client, server), (server, client):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if self._keeps(source):
                    # The answer to a delivery can bring more data before that has returned.
                    with self._delivering:
                        if self._keeps(source):
                            self.kept += data
                            continue
                sink.sendall(data)
        with suppress(OSError):
            if not self._keeps(source):
                sink.shutdown(socket.SHUT_WR)

    def _keeps(self, source):
        keeping = self._keeping
        return keeping and source is keeping[0]

    def keep(self):
        """From now on, keep what the newest client sends."""
        self._keeping = self._pairs[-1]

    def hang_up(self):
        """On that client alone. The server does not notice."""
        self._keeping[0].shutdown(socket.SHUT_RDWR)

    def deliver(self):
        """Send the server what was kept."""
        with self._delivering:
            self._keeping[1].sendall(self.kept)
            self._keeping, self.kept = None, b""

    def close(self):
        for each in (self._listener, *(end for pair in self._pairs for end in pair)):
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
