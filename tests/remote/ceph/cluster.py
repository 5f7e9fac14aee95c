"""A one-node Ceph cluster on loopback: one monitor, one BlueStore OSD, and cephx.

It needs the packages of the group `ceph`, and no root. To keep one running, as for a benchmark:

    python3 tests/remote/ceph/cluster.py [--gib 8] [--folder DIR] [IMAGE:MIB ...]
"""

import argparse
import base64
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from datetime import date
from pathlib import Path

POOL = "vms"
USER = "ringway"
TIMEOUT = 120
# After this many seconds of silence, Ceph takes a client for dead. Its default is 30.
WATCH_TIMEOUT = 15

CONFIG = """\
[global]
fsid = {fsid}
mon_host = [v2:127.0.0.1:{port}]
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
ms_bind_msgr1 = false
ms_bind_port_min = {first_port}
ms_bind_port_max = {last_port}
ms_max_backoff = 1
keyring = {folder}/keyring
run_dir = {folder}
crash_dir = {folder}
admin_socket =
log_file = {folder}/$name.log
mon_cluster_log_file = {folder}/cluster.log
osd_pool_default_size = 1
osd_pool_default_pg_autoscale_mode = off
osd_crush_chooseleaf_type = 0
auth_allow_insecure_global_id_reclaim = false
[mon]
mon_data = {folder}/mon
mon_data_avail_crit = 0
paxos_propose_interval = 0.05
[osd]
osd_data = {folder}/osd
osd_objectstore = bluestore
osd_client_watch_timeout = {watch_timeout}
osd_memory_target = 1073741824
osd_numa_auto_affinity = false
bluestore_block_size = {bytes}
"""


def new_key():
    """A cephx key: its type (AES), the time of its creation, and 16 bytes."""
    return base64.b64encode(struct.pack("<HIIH", 1, 1, 0, 16) + os.urandom(16)).decode()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Cluster:
    """A context manager. It has a pool POOL, and a user USER who may use that for RBD."""

    def __init__(self, gib=2, parent=None):
        self.folder = Path(tempfile.mkdtemp(prefix="rw-ceph-", dir=parent))
        self.config_file = self.folder / "ceph.conf"
        self.keyring = self.folder / "keyring"
        self.port, self.key, self._gib = free_port(), new_key(), gib
        self._processes = {}

    def __enter__(self):
        with ExitStack() as undo:
            undo.callback(self.close)
            self._create()
            undo.pop_all()
        return self

    def __exit__(self, *exception):
        self.close()

    def _create(self):
        fsid, osd_id, osd_key = uuid.uuid4(), uuid.uuid4(), new_key()
        # The OSD takes the first free ports of this range.
        ports = {"port": self.port, "first_port": 20000, "last_port": 30000}
        values = {"fsid": fsid, "folder": self.folder, "watch_timeout": WATCH_TIMEOUT, **ports}
        self.config_file.write_text(CONFIG.format(bytes=self._gib << 30, **values))
        everything = {"mon": "allow *", "osd": "allow *"}
        self._write_keyring(
            ("mon.", new_key(), {"mon": "allow *"}),
            ("client.admin", new_key(), everything),
            ("osd.0", osd_key, {"mon": "allow profile osd", "osd": "allow *"}),
            (f"client.{USER}", self.key, {"mon": "profile rbd", "osd": f"profile rbd pool={POOL}"}),
        )
        monmap, address = self.folder / "monmap", f"[v2:127.0.0.1:{self.port}]"
        self.run("monmaptool", "--create", "--fsid", fsid, "--addv", "a", address, monmap)
        self.run("ceph-mon", "--mkfs", "-i", "a", "--monmap", monmap)
        self.start("mon")
        (self.folder / "osd").mkdir()
        self.run("ceph-osd", "--mkfs", "-i", "0", "--osd-uuid", osd_id, "--no-mon-config")
        self.run("ceph", "osd", "new", osd_id)
        self.run("ceph", "osd", "pool", "create", POOL, "8")
        self.start("osd")
        self.run("rbd", "pool", "init", POOL)

    def _write_keyring(self, *entities):
        self.keyring.touch(0o600)
        with self.keyring.open("w") as file:
            for name, key, caps in entities:
                print(f"[{name}]\nkey = {key}", file=file)
                for service, cap in caps.items():
                    print(f'caps {service} = "{cap}"', file=file)

    def _command(self, program, *args):
        return [program, "-c", str(self.config_file), *map(str, args)]

    def run(self, program, *args):
        """Run one of Ceph's programs as the administrator, and return its output."""
        command = self._command(program, *args)
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False)
        if done.returncode:
            raise RuntimeError(f"{command} exited with {done.returncode}:\n{done.stderr}")
        return done.stdout

    def start(self, role):
        """Start the "mon" or the "osd"."""
        command = self._command(f"ceph-{role}", "-f", "-i", "a" if role == "mon" else "0")
        with (self.folder / f"{role}.out").open("ab") as log:
            self._processes[role] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def kill(self, role):
        process = self._processes.pop(role)
        process.kill()
        process.wait()

    @contextmanager
    def frozen(self, role="osd"):
        """An outage that starts and ends at once."""
        process = self._processes[role]
        process.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, process.pid, os.WSTOPPED)
            yield
        finally:
            process.send_signal(signal.SIGCONT)

    def create_image(self, name, mib, *options):
        self.run("rbd", "create", "--size", mib, *options, f"{POOL}/{name}")

    def watchers(self, image):
        """The addresses of the connections that have an image open."""
        status = json.loads(self.run("rbd", "status", "--format=json", f"{POOL}/{image}"))
        return [watcher["address"] for watcher in status["watchers"]]

    def blocklist(self):
        """The day until which each address is shut out."""
        lines = self.run("ceph", "osd", "blocklist", "ls").splitlines()
        return {line.split()[0]: date.fromisoformat(line.split()[1][:10]) for line in lines}

    def params(self, image):
        """For bdev_rbd_create."""
        config = {"mon_host": f"[v2:127.0.0.1:{self.port}]", "key": self.key, "ms_max_backoff": "1"}
        named = {"pool_name": POOL, "rbd_name": image, "block_size": 512}
        return named | {"user_id": USER, "config": config}

    def close(self):
        for role in list(self._processes):
            self.kill(role)
        shutil.rmtree(self.folder)


def main():
    parser = argparse.ArgumentParser(description="Run a Ceph cluster until SIGINT or SIGTERM.")
    parser.add_argument("--gib", type=int, default=8, help="the size of the OSD")
    parser.add_argument("--folder", help="where its data goes")
    parser.add_argument("images", nargs="*", metavar="IMAGE:MIB")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Cluster(args.gib, args.folder) as cluster:
            for image in args.images:
                cluster.create_image(*image.split(":"))
            params = {"pool_name": POOL, "user_id": USER, "config_file": str(cluster.config_file)}
            print(json.dumps(params), flush=True)
            while True:
                time.sleep(3600)
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
