"""SPDK's own vhost, which SPDK_VHOST names."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from ringway import Client, TransportError
from support.rig import CORE
from support.waiting import DEADLINE, wait_until

PROGRAM = os.environ.get("SPDK_VHOST")
needs_spdk = pytest.mark.skipif(not PROGRAM, reason="SPDK_VHOST does not name SPDK's vhost")
# A service file's flags, which both programs are given.
FLAGS = f"""--lcores 0@{CORE} -s 768 --no-huge -u --disable-cpumask-locks --num-trace-entries 0
    --msg-mempool-size 65535 --silence-noticelog""".split()


class Spdk:
    """It runs in `folder`, which has its sockets."""

    def __init__(self, folder):
        self.folder, self.rpc_socket = folder, folder / "spdk.sock"
        self.client = Client(self.rpc_socket, timeout=DEADLINE)
        with (folder / "spdk.log").open("ab") as log:
            self.process = subprocess.Popen(
                [PROGRAM, "-S", folder, "-r", self.rpc_socket, *FLAGS],
                cwd=folder,
                env=os.environ | {"RUNTIME_DIRECTORY": str(folder)},
                stdout=log,
                stderr=log,
            )

    def rpc(self, method, /, **params):
        return self.client.call(method, **params)

    def answers(self):
        assert self.process.poll() is None, (self.folder / "spdk.log").read_text()
        try:
            return self.rpc("framework_wait_init")
        except TransportError:
            return False

    def socket(self, ctrlr):
        return self.folder / ctrlr

    def stop(self):
        self.process.terminate()
        assert self.process.wait(DEADLINE) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def running_spdk(folder):
    spdk = Spdk(folder)
    try:
        wait_until(spdk.answers, "SPDK to answer")
        yield spdk
    finally:
        spdk.kill()
        spdk.client.close()
