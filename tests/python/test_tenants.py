"""Labels, quotas and teardown, as a provider uses them."""

import json

import pytest

from luks.vault import write_key
from lvol.reader import Reader
from python.findings import expect, findings
from python.metrics import Metrics
from ringway.labels import Selector, parse_labels
from scsi.rig import ScsiRig
from support.blk import Op
from support.frontend import ALL_PROTOCOL
from support.memory import MIB
from support.scsi import CHANGE
from support.vhost_user import BACKEND_CONFIG_CHANGE, Protocol
from support.waiting import wait_until

CLUSTER_SECTORS = MIB // 512
TENANTS = ("acme", "bolt", "cora")
UUID = "11111111-2222-3333-4444-555555555555"


def names(op, line):
    return sorted(row["name"].removeprefix("pool/") for row in op.json(line))


def labels(op):
    return {row["name"].removeprefix("pool/"): row["labels"] for row in op.json("volume list")}


def hang_up(op, name, guest):
    guest.disconnect()
    op.rig.wait_sessions(0, name)


@pytest.mark.parametrize(
    ("text", "matched"),
    [
        ("t=a", "a ax"),
        (" t == a , x ", "ax"),
        ("t!=a", "b none"),
        ("t,!x", "a b"),
        ("t=a,t=b", ""),
    ],
)
def test_selectors(text, matched):
    objects = {"a": {"t": "a"}, "ax": {"t": "a", "x": "1"}, "b": {"t": "b"}, "none": None}
    selector = Selector.parse(text)
    assert [name for name, own in objects.items() if selector.matches(own)] == matched.split()
    assert Selector.parse(str(selector)) == selector


@pytest.mark.parametrize(
    "text", ["", " ", "t=", "=a", "t=a,", "!t=a", "t=a b", "t=a=b", "t in (a)"]
)
def test_what_is_no_selector_and_no_label(text):
    for parse in (Selector.parse, lambda text: parse_labels([text])):
        with pytest.raises(ValueError, match=r"KEY=VALUE|a label's"):
            parse(text)


def test_labels_are_given_changed_and_selected_by(pool):
    made = pool.json(f"volume create pool/a 2M --label tenant=acme,tier=gold --uuid {UUID}")
    assert (made["uuid"], made["labels"]) == (UUID, {"tenant": "acme", "tier": "gold"})
    pool.ok("snapshot create pool/a s --label kept=yes")
    pool.ok("volume create pool/b --clone-of pool/a@s --label tenant=bolt --disk vm0")
    pool.ok("volume create pool/c --clone-of pool/a@s")
    assert pool.rig.controller("vm0")["labels"] == {"tenant": "bolt"}
    assert names(pool, "volume list -l tenant=acme") == ["a", "a@s"]
    assert names(pool, "volume list -l tenant -l '!tier'") == ["b"]
    assert "kept=yes,tenant=acme,tier=gold" in pool.ok("volume list")
    pool.ok("volume label pool/a tenant=cora --remove tier")
    pool.ok("volume label pool/a own=1 --no-snapshots")
    assert labels(pool) == {
        "a": {"tenant": "cora", "own": "1"},
        "a@s": {"tenant": "cora", "kept": "yes"},
        "b": {"tenant": "bolt"},
        "c": {},
    }
    pool.refused("volume create pool/d 1M --label tenant=", "a label's value")
    pool.refused(f"volume create pool/d 1M --uuid {UUID}", "its uuid is that of 'pool/a'")
    for selector in ("''", "tenant", "tenant!=bolt"):
        pool.refused(f"volume delete --destroy-data -l {selector}", "KEY=VALUE")
    pool.refused("volume delete --destroy-data -l tenant=bolt", "in use")
    pool.refused("volume delete -l tenant=cora", "--destroy-data")
    assert "its data stays in pool/b, pool/c" in pool.ok("volume delete -l tenant=cora -n")
    pool.ok("volume delete -l tenant=cora --destroy-data")
    assert names(pool, "volume list") == ["b", "c"]


def test_a_backup_brings_its_labels_unless_others_are_given(pool):
    pool.ok("volume create pool/a 2M --label tenant=acme")
    for name, since in (("one", ""), ("two", "--since one")):
        pool.ok(f"snapshot create pool/a {name}")
        pool.ok(f"volume export pool/a@{name} {{dir}}/{name}.qcow2 {since}")
        pool.ok(f"volume import {{dir}}/{name}.qcow2 pool/same")
        pool.ok(f"volume import {{dir}}/{name}.qcow2 pool/other --label owner=bolt")
    pool.ok("volume label pool/other tier=b")
    found = labels(pool)
    for volume, expected in (
        ("same", {"tenant": "acme"}),
        ("other", {"owner": "bolt", "tier": "b"}),
    ):
        assert [found[volume + end] for end in ("", "@one", "@two")] == [expected] * 3

    (pool.folder / "big.raw").write_bytes(b"x" * 3 * MIB)
    pool.ok("quota set pool tenant=acme 2M")
    result = pool.run("volume import {dir}/big.raw pool/big --label tenant=acme")
    assert (result.exit_code, "quota" in result.stderr, labels(pool)) == (1, True, found)


def test_teardown_takes_only_the_tenant_s_and_checks_all_first(pool):
    pool.ok("limit set-group shared --iops 10k")
    for name, tenant in (("a", "acme"), ("a2", "acme"), ("a3", "acme"), ("b", "bolt")):
        pool.ok(f"volume create pool/{name} 1M --label tenant={tenant} --group shared")
    pool.ok("disk create own --scsi pool/a")
    pool.ok("disk create mixed --scsi pool/a2 pool/b")
    pool.ok("disk create foreign pool/a3")
    pool.rpc("vhost_controller_set_labels", ctrlr="foreign", labels={"tenant": "bolt"})
    line = "teardown -l tenant=acme --destroy-data"
    pool.refused(line, "disk 'foreign' serves pool/a3, but its labels")
    pool.ok("disk delete foreign")
    pool.ok("nbd create pool/a3 {dir}/nbd.sock")
    pool.refused(line, "pool/a3", "in use")
    pool.ok("nbd delete {dir}/nbd.sock")
    pool.ok("bdev create malloc ram --size 8M")
    pool.ok("store create away ram")
    pool.ok("store close away")
    pool.refused(line, "may hold more with tenant=acme")
    pool.ok(f"{line} --force")
    assert names(pool, "volume list") == ["b"]
    (disk,) = pool.json("disk list")
    assert (disk["name"], [lun["bdev"] for lun in disk["luns"]]) == ("mixed", ["pool/b"])
    assert [group["name"] for group in pool.rpc("bdev_get_qos_groups")] == ["shared"]


def test_an_encrypted_volume_has_a_quota_a_policy_and_a_teardown_too(pool):
    key = write_key(pool.folder / "key")
    pool.ok("quota set pool tenant=acme 16M")
    own = "--label tenant=acme,keep-snapshots=1h --disk vm0"
    pool.ok(f"volume create pool/a 8M --encrypt --key-file {key} {own}")
    (guest := pool.rig.connect("vm0")).verify()
    assert len(pool.json("snapshot take --prune")) == 1
    assert pool.json("quota list")[0]["used"] == pool.json("snapshot list")[0]["allocated"] > 0
    process = pool.spawn("volume", "grow", "pool/a", "+1M", "--json", stdout=-1)
    guest.backend_request()
    assert guest.geometry().capacity == 9 * CLUSTER_SECTORS
    assert json.loads(process.communicate(timeout=30)[0])["not_told"] == []
    hang_up(pool, "vm0", guest)
    pool.ok("teardown -l tenant=acme --destroy-data")
    assert [pool.json(f"{kind} list") for kind in ("volume", "disk", "quota")] == [[]] * 3


def test_doctor_reports_overcommit(pool):
    pool.ok("volume create pool/a 100M")
    expect(findings(pool, "storage"), "ok")
    pool.ok("volume grow pool/a +900M")
    expect(findings(pool, "storage"), "warning", "has promised 1000 MiB")
    pool.ok("volume create pool/huge 320G")
    expect(findings(pool, "storage"), "failure", "pool/huge alone has 320 GiB")
    assert pool.json("store set-max-overcommit pool 10000x")["max_overcommit"] == 10_000
    expect(findings(pool, "storage"), "ok")
    pool.ok("store set-max-overcommit pool 250%")
    expect(findings(pool, "storage"), "failure", "over its cap of 2.5")
    pool.refused("volume create pool/b 1M", "its cap is 2.50")
    pool.refused("store set-max-overcommit pool 0", "how many times")
    assert pool.json("store set-max-overcommit pool none")["max_overcommit"] is None


def test_a_grow_says_when_the_guest_could_not_be_told(pool, monkeypatch):
    pool.ok("volume create pool/a 2M --disk vm0")
    assert pool.json("volume grow pool/a +1M")["size"] == 3 * MIB
    guest = pool.rig.connect("vm0")
    process = pool.spawn("volume", "grow", "pool/a", "+1M", "--json", stdout=-1, stderr=-1)
    assert guest.backend_request() == BACKEND_CONFIG_CHANGE
    assert guest.geometry().capacity == 4 * CLUSTER_SECTORS
    output, warnings = process.communicate(timeout=30)
    assert (json.loads(output)["not_told"], warnings) == ([], "")
    hang_up(pool, "vm0", guest)

    monkeypatch.setattr("ringway.commands._growth.TIMEOUT", 0.1)
    pool.rig.connect("vm0", protocol=ALL_PROTOCOL - Protocol.BACKEND_REQ).geometry()
    result = pool.run("volume grow pool/a 5M --json")
    assert (result.exit_code, json.loads(result.stdout)["not_told"]) == (0, ["vm0"])
    assert "the guest of disk 'vm0' still sees the old size" in result.stderr
    pool.refused("volume grow pool/a +", "write a size")

    pool.ok("volume create pool/lun 1M")
    pool.ok("disk create scsi --scsi pool/lun")
    for without, untold in ((0, []), (CHANGE, ["scsi"])):
        initiator = ScsiRig(pool.rig).connect("scsi", without=without)
        initiator.attentions()
        assert pool.json("volume grow pool/lun +1M")["not_told"] == untold
        hang_up(pool, "scsi", initiator)


def test_three_tenants_from_one_image_and_one_overruns_and_is_removed(pool):
    (pool.folder / "golden.raw").write_bytes(b"g" * 4 * MIB)
    pool.ok("volume import {dir}/golden.raw pool/golden --label tenant=provider")
    pool.ok("volume freeze pool/golden")
    guests = {}
    for number, name in enumerate(TENANTS, 1):
        if name == "cora":
            free_without = pool.json("store list")[0]["free"]
        pool.ok(f"quota set pool tenant={name} 8M")
        pool.ok(f"limit set-group {name} --iops 50k")
        own = f"--label tenant={name} --group {name} --disk {name}"
        pool.ok(f"volume create pool/{name} 64M --clone-of pool/golden {own}")
        guests[name] = guest = pool.rig.connect(name)
        assert guest.read(0, 512) == b"g" * 512
        guest.write(0, name.encode() * 1024 * number)

    bill = pool.json("usage --by tenant")["rows"]
    assert {row["name"]: row["bytes_written"] for row in bill} == {
        "acme": 4096,
        "bolt": 8192,
        "cora": 12288,
    }

    pool.ok("snapshot policy -l tenant --daily 7")
    assert len(pool.json("snapshot take --prune")) == len(TENANTS)
    for name in TENANTS:
        pool.ok(f"snapshot create pool/{name} nightly")
        pool.ok(f"volume export pool/{name}@nightly {{dir}}/{name}.qcow2")

    for cluster in range(7):
        guests["cora"].write(cluster * CLUSTER_SECTORS, b"c" * 4096)
    held = guests["cora"].submit(Op.WRITE, 7 * CLUSTER_SECTORS, b"c" * 4096)
    wait_until(lambda: pool.json("quota list -l tenant=cora")[0]["held_writes"], "a held write")
    for name in ("acme", "bolt"):
        for cluster in range(1, 5):
            guests[name].verify(cluster * CLUSTER_SECTORS)
    assert [row["used"] // MIB for row in pool.json("quota list")] == [5, 5, 8]
    expect(findings(pool, "storage"), "failure", "tenant=cora", "writes back (1) (disks: cora)")
    metrics = Metrics(pool.ok("exporter --once --selector tenant=cora"))
    assert (
        metrics("quota_used_bytes") == metrics("quota_size_bytes", label="tenant=cora") == 8 * MIB
    )
    assert not guests["cora"].is_done(held)

    line = "teardown --selector tenant=cora"
    pool.refused(f"{line} --destroy-data", "a VM is connected to disk 'cora'")
    hang_up(pool, "cora", guests.pop("cora"))
    pool.refused(line, "--destroy-data")
    shown = [row["kind"] for row in pool.json(f"{line} --dry-run")]
    assert shown == ["disk", "group", "volume", "snapshot", "snapshot", "quota"]
    pool.ok(f"{line} --destroy-data")
    assert "`ringway usage --selector tenant=cora --forget`" in pool.run(line).stderr
    (last,) = pool.json("usage --by tenant --selector tenant=cora --forget")["rows"]
    assert last["bytes_written"] >= 12288 + 7 * 4096
    assert pool.json("store list")[0]["free"] == free_without - 8 * MIB
    expect(findings(pool, "storage"), "ok")
    for name, guest in guests.items():
        assert guest.read(0, 4096) == name.encode() * 1024
        hang_up(pool, name, guest)

    pool.daemon.restart()
    stored = Reader(pool.folder / "drive.img")
    state = [path.read_bytes() for path in (pool.folder / "state").rglob("*") if path.is_file()]
    sockets = list(pool.daemon.socket_dir.iterdir())
    traces = repr((pool.state(), state, sockets, stored.layers, stored.attributes, stored.quotas))
    assert ("cora" in traces, "bolt" in traces) == (False, True)

    pool.ok("volume import {dir}/cora.qcow2 pool/back")
    assert labels(pool)["back"] == {"tenant": "cora", "keep-snapshots": "7d"}
    assert (
        pool.daemon.client.bdev_lvol_read("pool/back", 8192, 8192) == b"cora" * 1024 + b"g" * 4096
    )
