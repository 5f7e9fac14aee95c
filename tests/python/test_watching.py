"""Watching without root, by labels, and by limit groups."""

import json
import os
import subprocess
import sys

import pytest

from python.metrics import Metrics, promtool
from ringway import Client, TransportError, connection
from ringway.labels import Selector
from ringway.monitoring.rates import Sample, rates
from support.blk import Op
from support.rig import ONE_CORE

WATCHER = 54321


@pytest.fixture
def tenants(pool):
    """The tenant of `a` is on its volume, that of `b` on its disk, and `c` has both."""
    pool.ok("limit set-group gold --iops 1000 --write-bandwidth 100M")
    pool.ok("limit set-group spare --iops 5")
    for name, of_volume, of_disk in [
        ("a", "acme", None),
        ("b", None, "acme"),
        ("c", "acme", "cog"),
    ]:
        labels = [tenant and {"tenant": tenant} for tenant in (of_volume, of_disk)]
        pool.rpc(
            "bdev_lvol_create", lvs_name="pool", lvol_name=name, size_in_mib=4, labels=labels[0]
        )
        pool.rig.export(name, f"pool/{name}", labels=labels[1])
    for name in "ac":
        pool.ok(f"limit set pool/{name} --group gold")
    return pool


def test_the_read_only_socket_serves_the_verbs_that_watch(tenants):
    tenants.daemon.restart(*ONE_CORE, "--state-dir", tenants.folder / "state", "--monitor-socket=w")
    tenants.rig.connect("a").verify()
    watch = f"-s {tenants.daemon.dir}/w"
    assert len(tenants.json(f"{watch} top -n 1 -i 0.1")["bdevs"]) == 3
    assert Metrics(tenants.ok(f"{watch} exporter --once"))("disk_connections", disk="a") == 1
    assert tenants.json("usage")["rows"] == tenants.json(f"{watch} usage")["rows"]
    assert tenants.json("disk list") == tenants.json(f"{watch} disk list")

    def findings(line):
        every = json.loads(tenants.run(f"{line} doctor --json").stdout)
        return [(f["check"], f["level"]) for f in every if f["check"] != "sockets"]

    assert findings(watch) == findings("")
    tenants.refused(f"{watch} disk delete b", "read-only socket")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_a_member_of_the_group_finds_the_read_only_socket(start_rig):
    rig = start_rig("--monitor-socket", "monitor.sock", "--monitor-group", str(WATCHER))
    rig.serve()
    rig.daemon.dir.chmod(0o755)
    # The checkout may be closed to that user, so all is imported first.
    script = f"""
import os, encodings.idna, ringway.commands.doctor, ringway.commands.top, ringway.desired.kinds
from ringway import Client, cli, connection
from ringway.desired.host import Host
connection.SERVICE_SOCKET = {str(rig.daemon.rpc_socket)!r}
connection.MONITOR_SOCKET = {str(rig.daemon.dir / "monitor.sock")!r}
Host(Client())
verbs = ringway.commands.top.top, ringway.commands.doctor.doctor
os.setgroups([]); os.setgid({WATCHER}); os.setuid({WATCHER})
for verb, words in zip(verbs, (["-n1", "-i0.1", "--json"], ["--json"])):
    try:
        verb.main(words, obj=Client())
    except SystemExit:
        pass
"""
    env = {key: value for key, value in os.environ.items() if key != "RINGWAY_SOCKET"}
    output = subprocess.check_output([sys.executable, "-c", script], env=env, text=True, timeout=60)
    frame, _, findings = output.partition("\n")
    assert [row["disks"] for row in json.loads(frame)["bdevs"]] == [["vm0"]]
    first = json.loads(findings)[0]
    assert (first["level"], "monitor.sock" in first["text"]) == ("ok", True)


def test_a_watcher_finds_its_socket_again_after_a_restart(start_daemon, monkeypatch):
    daemon = start_daemon("--monitor-socket", "monitor.sock")
    monkeypatch.delenv("RINGWAY_SOCKET", raising=False)
    monkeypatch.setattr(connection, "SERVICE_SOCKET", str(daemon.dir / "closed.sock"))
    monkeypatch.setattr(connection, "MONITOR_SOCKET", str(daemon.dir / "monitor.sock"))
    monkeypatch.setattr(connection, "DEFAULT_SOCKET", str(daemon.dir / "spdk.sock"))
    with Client() as client:
        assert client.peer().pid == daemon.pid
        daemon.stop()
        with pytest.raises(TransportError):
            client.peer()
        assert daemon.start().pid == client.peer().pid


def test_top_and_the_exporter_select_by_labels(tenants):
    def shown(selector):
        frame = tenants.json(f"top -n 1 -i 0.1 --sort name -l {selector}")
        return [row["bdev"] for row in frame["bdevs"]], [row["group"] for row in frame["groups"]]

    assert shown("tenant=acme") == (["pool/a", "pool/b"], ["gold"])
    assert shown("tenant!=acme") == (["pool/c"], ["gold"])
    assert shown("tenant=nobody") == ([], [])
    promtool("check", "metrics", stdin=(text := tenants.ok("exporter --once -l tenant=acme")))
    metrics = Metrics(text)
    for key, names in [("bdev", {"pool/a", "pool/b"}), ("disk", {*"ab"}), ("group", {"gold"})]:
        assert {sample.labels[key] for sample in metrics.samples if key in sample.labels} == names
    assert (metrics("up"), metrics("disk_label_info", disk="b", value="acme")) == (1, 1)
    assert not [sample for sample in metrics.samples if "store" in sample.name]


def test_a_group_has_the_traffic_of_all_its_members(tenants):
    client, selector = tenants.daemon.client, Selector.parse("tenant=cog")
    old = Sample.take(client, False, None, selector)
    for disk, count in (("a", 3), ("b", 4), ("c", 5)):
        guest = tenants.rig.connect(disk)
        guest.finish([guest.submit(Op.WRITE, 0, bytes(4096)) for _ in range(count)])
    frame = rates(Sample.take(client, False, old, selector), old)
    (group,) = frame["groups"]
    assert round(group["write_bandwidth"] * frame["seconds"]) == 8 * 4096
    assert group["used"] == pytest.approx(8 / frame["seconds"] / 1000)
    assert [line.split()[:2] for line in tenants.ok("top -n 1 -i 0.1").splitlines()[-4:-1]] == [
        ["GROUP", "BDEVS"],
        ["gold", "2"],
        ["spare", "-"],
    ]


def test_the_verbs_for_disks_take_serials_sockets_and_labels(tenants):
    tenants.ok("volume create pool/d 1M")
    socket = tenants.daemon.dir / "mine"
    tenants.refused("disk create d --scsi pool/d drive --serial x", "--serial is for one")
    made = tenants.json(f"disk create d pool/d --serial S-1 --socket {socket} --label a=1,b=2")
    assert (made["serial"], made["socket"]) == ("S-1", str(socket))
    assert tenants.json("disk label d tenant=acme --remove a") == {"b": "2", "tenant": "acme"}
    assert [row["name"] for row in tenants.json("disk list -l tenant=acme")] == ["a", "b", "d"]
    assert tenants.ok("disk list -l b --wide").split()[-2:] == ["S-1", "b=2,tenant=acme"]
    tenants.ok("disk delete d --missing-ok")
    tenants.ok("disk delete d --missing-ok")
    tenants.refused("disk delete d", "no disk")
