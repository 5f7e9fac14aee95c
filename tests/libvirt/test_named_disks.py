"""A disk that a domain names is in use, although no VM is connected to it."""

import json
import shutil

import pytest

import libvirt
from ringway.vm import census
from support.rig import ONE_CORE

KEPT = "bdevs: [{name: a, type: 'null', size: 1M}]\n"


@pytest.fixture
def apply(ringway, tmp_path):
    def run(text, *flags, status=0):
        (tmp_path / "host.yaml").write_text(text)
        return ringway("apply", str(tmp_path / "host.yaml"), *flags, status=status)

    return run


def test_a_defined_domain_keeps_its_disk(rig, libvirtd, ringway, domain_xml, apply):
    apply(KEPT + "disks: [{name: boot, bdev: a}, {name: spare, type: scsi}]")
    # As one that was written by other means may reach it.
    (rig.folder / "link").symlink_to(rig.daemon.socket_dir)
    xml = domain_xml("db & é", "boot").replace(str(rig.daemon.socket_dir), f"{rig.folder}/link/")
    domain = libvirtd.define(xml)
    named = "libvirt's defined domain 'db & é' has"
    assert named in ringway("disk", "delete", "boot", status=1)
    for flags in (["--prune"], ["--prune", "--dry-run"]):
        assert named in apply(KEPT, *flags, status=1)
    assert named in apply(KEPT + "disks: [{name: boot, type: scsi}]", "--repoint=boot", status=1)
    assert "remove disk 'boot'" in apply(KEPT + "disks: [{name: boot, bdev: a, packed_ring: on}]")
    ringway("disk", "delete", "spare")
    domain.undefine()
    apply(KEPT, "--prune")
    assert rig.rpc("vhost_get_controllers") == []


def test_usage_is_summed_by_domain(rig, libvirtd, ringway, domain_xml):
    for name, labels in (
        ("boot", None),
        ("data", None),
        ("lent", {"vm": "other"}),
        ("spare", None),
    ):
        rig.serve(name, labels=labels)
        rig.connect(name).verify()
    rig.disconnect()
    libvirtd.define(domain_xml("web", "boot", "data", "lent"))
    rows = json.loads(ringway("usage", "--json"))["rows"]
    assert [(row["name"], row["disks"], row["writes"]) for row in rows if row["size"]] == [
        ("other", ["lent"], 1),
        ("web", ["boot", "data"], 2),
        (None, ["spare"], 1),
    ]


def test_a_lun_needs_unplug_and_force_deletes(rig, libvirtd, serve, ringway, domain_xml):
    serve("scsi", scsi=True)
    libvirtd.define(domain_xml("vm", "scsi"))
    assert "or give --unplug" in ringway("disk", "remove-lun", "scsi", "disk0", status=1)
    ringway("disk", "remove-lun", "scsi", "disk0", "--unplug")
    assert "or give --force" in ringway("disk", "delete", "scsi", status=1)
    ringway("disk", "delete", "scsi", "--force")
    assert rig.rpc("vhost_get_controllers") == []


def test_a_saved_domain_keeps_a_disk_that_its_definition_lacks(
    rig, libvirtd, serve, ringway, domain_xml, apply
):
    serve("boot", migratable=True)
    serve("other")
    domain = libvirtd.define(domain_xml("vm", "boot"))
    domain.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED)
    ringway("detach", "vm", "boot", "--config")
    domain.managedSave()
    rig.wait_sessions(0, "boot")
    named = "libvirt's saved domain 'vm' has"
    assert named in ringway("disk", "delete", "boot", status=1)
    assert named in apply("disks: [{name: boot, bdev: disk0, packed_ring: true}]", status=1)
    assert named in ringway("libvirt-xml", "boot", "--domain=second", status=1)
    libvirtd.define(domain_xml("second", "other"))
    assert "in use by domain 'vm'" in ringway("attach", "second", "boot", status=1)
    domain.managedSaveRemove()
    ringway("disk", "delete", "boot")


def test_a_second_domain_gets_only_disks_that_are_for_many(
    libvirtd, serve, ringway, domain_xml, example
):
    serve("own")
    serve("base", readonly=True)
    serve("cluster", shared=True)
    libvirtd.define(domain_xml("first", "own", "base", "cluster"))
    libvirtd.define(domain_xml("first", "own", "base", "cluster"))
    done = example("define.sh", "second", "base", "own", "--accel=tcg")
    assert (done.returncode, "domain 'first' has the disk 'own'" in done.stderr) == (1, True)
    assert len(libvirtd.connection.listAllDomains()) == 1
    libvirtd.define(domain_xml("second", "base"))
    ringway("attach", "second", "cluster")
    assert "<name>third</name>" in domain_xml("third", "own", "--force")


def test_a_missing_disk_is_not_given_up_under_its_domain(
    libvirtd, ringway, domain_xml, environment, start_rig, tmp_path, apply
):
    daemon = start_rig(*ONE_CORE, "--state-dir", tmp_path / "state").daemon
    environment["RINGWAY_SOCKET"] = str(daemon.rpc_socket)
    for name in ("drive", "unrelated"):
        ringway("bdev", "create", "uring", name, f"--path={tmp_path}/{name}.img", "--size=16M")
    ringway("store", "create", "pool", "drive")
    ringway("volume", "create", "pool/vm", "1M", "--disk=vm")
    libvirtd.define(domain_xml("vm", "vm"))
    daemon.stop()
    for name in ("drive", "unrelated"):
        (tmp_path / f"{name}.img").unlink()
    daemon.start()
    for line in ("disk delete vm", "bdev delete drive"):
        assert "domain 'vm' has disk 'vm'" in ringway(*line.split(), status=1)
    assert "domain 'vm' has it" in apply("{}", "--prune", status=1)
    ringway("bdev", "delete", "unrelated")
    ringway("bdev", "delete", "drive", "--force")
    assert json.loads(ringway("bdev", "list", "--json")) == []


def test_a_libvirt_that_does_not_answer_is_not_taken_for_none(
    serve, ringway, environment, tmp_path
):
    serve("one")
    serve("two")
    environment["LIBVIRT_DEFAULT_URI"] = f"qemu+unix:///system?socket={tmp_path}/stopped"
    complaint = ringway("disk", "delete", "one", status=1)
    assert all(words in complaint for words in ("does not tell", "stopped", "--force"))
    ringway("disk", "delete", "one", "--force")
    environment["PATH"] = str(tmp_path)
    ringway("disk", "delete", "two")


@pytest.mark.parametrize(
    ("sign", "variable", "asked"),
    [
        (None, "", ""),
        ("run/virtqemud-sock-ro", "", "qemu:///system"),
        ("etc/vm.xml", "qemu+ssh://elsewhere.invalid/system", "qemu:///system"),
        ("config/libvirt/qemu/vm.xml", "", "qemu:///session"),
    ],
)
def test_which_libvirt_is_asked(
    serve, ringway, environment, monkeypatch, tmp_path, sign, variable, asked
):
    """This virsh only says what it was asked."""
    virsh = tmp_path / "virsh"
    virsh.write_text(f'#!{shutil.which("sh")}\necho "$3" >&2\n')
    virsh.chmod(0o755)
    environment.update(
        PATH=str(tmp_path), LIBVIRT_DEFAULT_URI=variable, XDG_CONFIG_HOME=f"{tmp_path}/config"
    )
    monkeypatch.setattr(census, "SYSTEM_SOCKETS", tmp_path / "run")
    monkeypatch.setattr(census, "SYSTEM_DEFINITIONS", tmp_path / "etc")
    if sign:
        (tmp_path / sign).parent.mkdir(parents=True)
        (tmp_path / sign).touch()
    serve("disk")
    answer = ringway("disk", "delete", "disk", status=int(bool(asked)))
    assert (f"--connect={asked}" if asked else "Deleted") in answer


def test_a_disk_that_connects_is_for_libvirt_only_as_scsi(
    rig, libvirtd, serve, ringway, domain_xml
):
    folder = libvirtd.dir / "listeners"
    folder.mkdir()
    folder.chmod(0o777)
    serve("blk", connect_to=f"{folder}/blk")
    serve("scsi", scsi=True, connect_to=f"{folder}/scsi", owner="64055")
    assert "<disk> cannot listen" in ringway("libvirt-xml", "blk", status=1)
    domain = libvirtd.define(domain_xml("vm", "scsi"))
    assert "<disk> cannot listen" in ringway("attach", "vm", "blk", status=1)
    assert rig.controller("blk")["access"]["owner"] is None
    domain.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED)
    assert [session["uid"] for session in rig.controller("scsi")["sessions"]] == [64055]
