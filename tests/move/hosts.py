"""Two daemons, and a test front end that stands in for a QEMU which migrates between them."""

import json
import socket
import threading
from contextlib import suppress

from move.command import migrating
from move.stores import Stores
from ringway import RpcError
from support.waiting import wait_until


class Monitor:
    """As much of QMP as the command uses. The test says when the VM switches over."""

    def __init__(self, path):
        self.path, self.status = path, None
        self.has_switched = False
        self.on_question = lambda: None
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        threading.Thread(target=self._serve, daemon=True).start()

    def _answer(self, command):
        self.on_question()
        if command == "migrate":
            self.status = "active"
        elif command == "migrate_cancel":
            self.status = "completed" if self.has_switched else "cancelled"
        elif command == "query-status":
            return {"status": "postmigrate" if self.status == "completed" else "running"}
        return {"status": self.status} if self.status else {}

    def _serve(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                with suppress(OSError), client, client.makefile("rw", 1) as stream:
                    print('{"QMP": {}}', file=stream, flush=True)
                    for line in iter(stream.readline, ""):
                        answer = self._answer(json.loads(line)["execute"])
                        print(json.dumps({"return": answer}), file=stream, flush=True)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class Hosts:
    """A VM with two disks, on `home`. Each daemon has a state folder, and a store `pool`."""

    def __init__(self, start_rig, folder, sshd):
        self.sshd, sides = sshd, []
        for name in "ab":
            (folder / name).mkdir()
            rig = start_rig("--state-dir", folder / name / "state")
            rig.folder = folder / name
            sides.append(Stores(rig, "pool", faulty=False))
        self.home, self.away = sides
        self.guests = [self.home.serve(f"pool/{n}", 2, n, migratable=True) for n in ("vm0", "vm1")]
        self.monitor = Monitor(self.home.rig.daemon.dir / "qmp")

    def migrate(self, *options, to=None):
        daemons = self.home.rig.daemon, to or self.away.rig.daemon
        return migrating(self.sshd, *daemons, self.monitor.path, "--incoming=tcp:far:1", *options)

    def migrate_slowly(self):
        """The copy takes 4 s, which leaves time for wait_for_copy()."""
        for guest in self.guests:
            guest.fill()
        return self.migrate("--rate=1M")

    def until(self, condition, what):
        return wait_until(lambda: [each.turn() for each in self.guests] and condition(), what)

    def wait_for_copy(self):
        """Hold the copy of migrate_slowly()."""
        transits = self.home.client.bdev_lvol_get_transits
        self.until(lambda: sum(bool(each["job"]) for each in transits()) == 2, "the copy")
        for each in transits():
            self.home.client.job_set_rate(each["job"], 1)

    def release_copy(self):
        """A copy that is held sends nothing, and so notices no trouble."""
        for job in self.home.client.job_get_jobs():
            with suppress(RpcError):  # it has ended
                self.home.client.job_set_rate(job["id"], 0)

    def wait_for_qemu(self, command):
        def has_begun():
            assert not command.has_ended(), command.output()
            return self.monitor.status == "active"

        self.until(has_begun, "QEMU's migration")
        for guest in self.guests:
            guest.work(3)

    def switch(self):
        for guest in self.guests:
            guest.turn()
            guest.disk.stop_queue(0)
            guest.disk.disconnect()
            guest.disk.forget_inflight()
            guest.disk.path = self.away.rig.daemon.socket(guest.disk.path.name)
            guest.disk.open()
        self.monitor.has_switched = True

    def crash(self, side, end=None):
        (end or side.rig.daemon.kill)()
        side.rig.daemon.start()
        wait_until(lambda: not side.rig.rpc("state_get_missing"), "the disks")
        for guest in self.guests:
            if guest.disk.path.parent == side.rig.daemon.socket_dir:
                guest.disk.reconnect()

    def check(self, has_moved):
        if has_moved:
            self.home, self.away = self.away, self.home
        self.monitor.status, self.monitor.has_switched = None, False
        for guest in self.guests:
            guest.work(3)
            guest.verify()
        self.away.wait_resolved()
        assert (set(self.home.volumes()), self.home.transits()) == ({"pool/vm0", "pool/vm1"}, {})
        assert (self.away.volumes(), self.away.used("pool")) == ({}, 0)
        assert self.away.rig.rpc("vhost_get_controllers") == []
        assert self.away.rig.rpc("state_get_missing") == self.away.rig.rpc("nbd_get_exports") == []
