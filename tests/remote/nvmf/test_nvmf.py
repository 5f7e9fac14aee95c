"""Disks on Linux's NVMe/TCP target. It, ringwayd and ringway-perf all run in one guest."""

import errno
import json
import shlex
import signal
import sys
import time
from contextlib import contextmanager
from uuid import NAMESPACE_OID, uuid5

import pytest

from nvme.lab import COMPLAINT, PERF, RPC_CLIENT, Lab
from ringway_vm import Guest, Machine, Memory
from support.daemon import RELEASE, ROOT, built
from support.rig import refused
from support.waiting import wait_until

pytestmark = pytest.mark.timeout(900)

NQN, DECOY = "nqn.2026-01.test:disks", "nqn.2026-01.test:decoy"
HOST_NQN = "nqn.2026-01.test:host"
TARGET = "/sys/kernel/config/nvmet"
# Longer than all of the tries that a failed command gets.
OUTAGE_S = 7
DISKS = {"uring": 1, "uring_cmd": 2}


def wait_for(condition, what):
    """Each look costs the emulated guest much, so there are few."""
    wait_until(lambda: time.sleep(0.5) or condition(), what, timeout=180)


def identity(nqn, nsid):
    return uuid5(NAMESPACE_OID, f"{nqn}/{nsid}")


def document(**changes):
    common = {"type": "nvmf", "address": "127.0.0.1", "nqn": NQN, "host_nqn": HOST_NQN}
    bdevs = [
        common | {"name": name, "engine": name, "nsid": n} | changes for name, n in DISKS.items()
    ]
    bdevs.append({"name": "local", "type": "malloc", "size": "1M"})
    return {"bdevs": bdevs, "disks": [{"name": b["name"], "bdev": b["name"]} for b in bdevs]}


class Fabric(Lab):
    def __init__(self, guest):
        super().__init__(guest, None)
        path = f"PYTHONPATH={ROOT}/python"
        self._applier = guest.start(
            f"{path} exec {sys.executable} {ROOT}/tests/remote/nvmf/in_guest.py"
        )
        script = "mount -t configfs none /sys/kernel/config; mount -t tmpfs none /mnt\n"
        script += f"mkdir {TARGET}/ports/1; cd $_\n"
        for name, value in {
            "trtype": "tcp",
            "adrfam": "ipv4",
            "traddr": "127.0.0.1",
            "trsvcid": 4420,
        }.items():
            script += f"echo {value} >addr_{name}\n"
        for nqn in (NQN, DECOY):
            script += f"mkdir {TARGET}/subsystems/{nqn}; echo 1 >$_/attr_allow_any_host\n"
            for nsid in DISKS.values():
                script += f"""truncate -s 4M /mnt/{nqn}-{nsid}
                    mkdir {TARGET}/subsystems/{nqn}/namespaces/{nsid}; cd $_
                    echo -n /mnt/{nqn}-{nsid} >device_path; echo 1 >buffered_io
                    echo {identity(nqn, nsid)} >device_uuid; echo 1 >enable\n"""
            script += f"ln -s {TARGET}/subsystems/{nqn} {TARGET}/ports/1/subsystems/\n"
        guest.run(script)

        def listens():
            assert self._applier.running(), self._applier.wait()
            return not guest.run("test -S /run/apply", check=False).status

        wait_for(listens, "Python to start in the guest")

    def apply(self, declared, *flags):
        client = RPC_CLIENT.replace("/run/rpc", "/run/apply")
        output = self.guest.run(shlex.join(["perl", "-e", client, json.dumps([declared, *flags])]))
        return json.loads(output.stdout or self._applier.wait().stdout)

    def changes(self, declared, *flags):
        outcome = self.apply(declared, *flags)
        assert outcome["error"] is None
        return [change["text"] for change in outcome["changes"]]

    def start_daemon(self):
        flags = "-S /run -r /run/rpc --state-dir /run/state"
        self._daemon = self.guest.start(f"exec {RELEASE} {flags} 2>>/shared/log")
        wait_for(lambda: self.rpc("spdk_get_version"), "the daemon")

    def stop_daemon(self):
        self._daemon.send_signal(signal.SIGTERM)
        self._daemon.wait()

    def disconnect(self):
        self.guest.run(
            "for f in /sys/class/nvme/*/delete_controller; do [ ! -e $f ] || echo 1 >$f; done"
        )

    def states(self):
        return self.guest.run("cat /sys/class/nvme/*/state").stdout.split()

    @contextmanager
    def outage(self):
        """The target drops its connections, and refuses new ones."""
        self.guest.run(f"rm {TARGET}/ports/1/subsystems/*")
        try:
            wait_for(lambda: self.states() == ["connecting"], "the kernel to notice")
            yield
        finally:
            self.guest.run(f"ln -s {TARGET}/subsystems/* {TARGET}/ports/1/subsystems/")

    def writes(self):
        return {
            each["name"]: each["num_write_ops"] for each in self.rpc("bdev_get_iostat")["bdevs"]
        }

    def wait_for_writes(self, load):
        goals = {name: count + 30 for name, count in self.writes().items() if name in DISKS}

        def reached():
            assert load.running(), load.wait()
            return all(count > goals.get(name, -1) for name, count in self.writes().items())

        wait_for(reached, "more writes")

    def backings(self):
        found = {bdev["name"]: bdev["driver_specific"] for bdev in self.rpc("bdev_get_bdevs")}
        return {name: found[name][name] for name in DISKS if name in found}

    def is_blank(self, nqn, nsid):
        return not self.guest.run(f"cmp -n 4M /mnt/{nqn}-{nsid} /dev/zero", check=False).status


@pytest.fixture(scope="module")
def shared_fabric():
    built(RELEASE)
    with Guest(Machine(memory=[Memory(1024)], modules=["nvmet-tcp"])) as guest:
        yield Fabric(guest)
        assert not COMPLAINT.search(log := guest.kernel_log()), log


@pytest.fixture
def fabric(shared_fabric):
    """A new daemon, blank namespaces and no connection."""
    run = shared_fabric.guest.run
    run("rm -rf /run/state /shared/log; truncate -s 0 /mnt/nqn*; truncate -s 4M /mnt/nqn*")
    shared_fabric.start_daemon()
    yield shared_fabric
    print(shared_fabric.log())
    shared_fabric.disconnect()
    shared_fabric.stop_daemon()


@pytest.mark.parametrize("multipath", ["N", "Y"])
def test_outage_holds_io_and_local_disks_go_on(fabric, multipath):
    fabric.guest.run(f"modprobe -r nvme-tcp nvme-core; modprobe nvme-core multipath={multipath}")
    assert "connect to" in fabric.changes(document(), "--dry-run")[0]
    fabric.guest.run("! ls /sys/class/nvme/nvme*")
    assert fabric.changes(document())
    assert fabric.changes(document()) == []
    controllers = fabric.rpc("vhost_get_controllers")
    assert {each["ctrlr"] for each in controllers if each["migratable"]} == set(DISKS)
    heads = fabric.guest.run("ls -d /sys/class/nvme-subsystem/*/ng*", check=False).stdout.split()
    assert len(heads) == (2 if multipath == "Y" else 0)

    load = fabric.start_load(DISKS, "-t 600 -q 4 -b 12k --size 192k")
    fabric.wait_for_writes(load)
    with fabric.outage():
        time.sleep(1)
        before = fabric.writes()
        fabric.verify(["local"], "-n 50")
        assert fabric.changes(document()) == []
        time.sleep(OUTAGE_S - 1)
        assert load.running(), load.wait()
        assert fabric.writes() | {"local": 0} == before | {"local": 0}
    fabric.wait_for_writes(load)
    load.send_signal(signal.SIGTERM)
    assert all(disk["blocks_read_back"] for disk in json.loads(load.wait().stdout)["disks"])
    assert "failed" not in fabric.log()


def test_namespace_is_found_under_another_name_and_no_other_is_taken(fabric):
    fabric.changes(document())
    before = fabric.backings()
    assert [each["identity"] for each in before.values()] == [
        f"uuid.{identity(NQN, n)} nqn {NQN} nsid {n}" for n in (1, 2)
    ]

    # One that is disconnected on purpose fails and does not hang. It comes back as a new device.
    fabric.disconnect()
    for name in DISKS:
        done = fabric.guest.run(f"{PERF} vhost /run/{name} -n 1 --timeout 100", 60, check=False)
        assert done.status
        assert f"controller '{name}' fails a request" in fabric.log()
    assert "connect to" in fabric.changes(document())[0]

    def are_back():
        names = {each["filename"] for each in fabric.backings().values()}
        old = {each["filename"] for each in before.values()}
        return len(names - old) == 2 and not fabric.rpc("state_get_missing")

    wait_for(are_back, "the namespaces to be opened anew")
    fabric.verify(DISKS, "-n 10")
    fabric.guest.run("truncate -s 0 /mnt/nqn*; truncate -s 4M /mnt/nqn*")
    fabric.disconnect()

    # As at a boot, with another subsystem first.
    fabric.stop_daemon()
    fabric.guest.run(f"nvme connect -t tcp -a 127.0.0.1 -s 4420 -q {HOST_NQN} -n {DECOY}")
    old_names = " ".join(each["filename"] for each in before.values())
    fabric.guest.run(f"until ls {old_names}; do sleep 0.1; done")
    fabric.start_daemon()
    assert fabric.backings() == {}
    fabric.verify(["local"], "-n 10")
    assert "connect to" in fabric.changes(document())[0]
    wait_for(lambda: len(fabric.rpc("vhost_get_controllers")) == 3, "the disks")
    for name, now in fabric.backings().items():
        assert now["identity"] == before[name]["identity"]
        assert now["filename"] != before[name]["filename"]
    assert fabric.changes(document()) == []

    for name, nsid in DISKS.items():
        assert fabric.is_blank(NQN, nsid)
        fabric.verify([name], "-n 40")
        assert not fabric.is_blank(NQN, nsid)
        assert fabric.is_blank(DECOY, nsid)

    assert "declare its `identity`" in fabric.apply(document(nqn=DECOY))["error"]
    moved = document()
    moved["bdevs"][0] |= {"nqn": DECOY, "identity": f"uuid.{identity(DECOY, 1)}"}
    assert "--repoint uring" in fabric.apply(moved)["error"]
    # The decoy was connected by hand, with the kernel's time limit.
    assert any("wait for ever" in change for change in fabric.changes(moved, "--repoint=uring"))
    assert fabric.backings()["uring"]["identity"].startswith(f"uuid.{identity(DECOY, 1)} ")
    assert fabric.guest.run("cat /sys/class/nvme/*/ctrl_loss_tmo").stdout.split() == ["off"] * 2


def test_daemon_starts_during_an_outage(fabric):
    fabric.changes(document())
    fabric.stop_daemon()
    with fabric.outage():
        fabric.start_daemon()
        fabric.verify(["local"], "-n 10")
        assert "cannot be reached" in " ".join(fabric.apply(document())["waiting"])
        with refused(-errno.EBUSY, "cannot be reached"):
            fabric.rpc("bdev_aio_create", name="other", filename="/dev/nvme0n1")
    wait_for(lambda: not fabric.rpc("state_get_missing"), "the disks")
    fabric.verify(DISKS, "-n 20")


def test_target_that_cannot_be_reached(fabric):
    listen = "socket(S, 2, 1, 0); bind(S, pack('SnNx8', 2, 4421, 0x7f000001)); listen(S, 9); sleep"
    silent = fabric.guest.start(shlex.join(["exec", "perl", "-e", listen]))
    for changes, cause in [
        ({"port": 4422}, "cannot connect to"),
        ({"nqn": f"{NQN}-absent"}, "cannot connect to"),
        ({"port": 4421}, "cannot connect to"),
        ({"identity": "uuid.other"}, f"has the identity uuid.{identity(NQN, 1)}"),
    ]:
        outcome = fabric.apply(document(**changes))
        assert cause in outcome["error"]
        assert outcome["seconds"] < 15
    silent.send_signal(signal.SIGTERM)
    absent = document()
    absent["bdevs"][0]["nsid"] = 9
    assert "no namespace 9; it offers 1, 2" in fabric.apply(absent)["error"]
    assert fabric.backings() == {}


def test_the_benchmark_has_the_kernel_s_initiator_as_a_contender(fabric):
    script = """if True:
        from ringway.bench import nvme_tcp
        import sys
        with nvme_tcp.through_kernel(nvme_tcp.storage(sys.argv[1], False), "uring") as device:
            print(open(device.name, "rb").read(4).decode())
    """
    fabric.guest.run(f"printf mark | dd of=/mnt/{NQN}-1 conv=notrunc")
    command = shlex.join([sys.executable, "-c", script, f"tcp://127.0.0.1/{NQN}"])
    assert fabric.guest.run(f"PYTHONPATH={ROOT}/python {command}", 300).stdout == "mark\n"
    fabric.guest.run("! ls /sys/class/nvme/nvme*")
