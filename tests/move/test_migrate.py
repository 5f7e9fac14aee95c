"""`ringway migrate` between two daemons over ssh, with a test front end in QEMU's place."""

import errno
import os
import signal
import uuid
from unittest.mock import Mock

from move.command import migrating
from ringway.migration import disks
from scsi.rig import ScsiRig
from support.blk import Op
from support.rig import INVALID_PARAMS, refused
from support.waiting import wait_until


def test_there_and_back(hosts):
    serial = hosts.home.rig.controller("vm0")["backend_specific"]["block"]["serial"]
    hosts.home.client.vhost_controller_set_labels("vm0", {"vm": "web"})
    hosts.home.rig.rpc("bdev_set_qos_limit", name="pool/vm0", rw_ios_per_sec=50000)
    hosts.home.client.bdev_lvol_snapshot("pool/vm1", "left")
    hosts.home.client.bdev_lvol_delete("pool/left")
    before = hosts.home.rig.describe("pool/vm0")
    for _ in range(2):
        with hosts.migrate() as command:
            hosts.wait_for_qemu(command)
            assert set(hosts.home.transits().values()) == {"leaving"}
            with hosts.migrate("--resolve") as second:
                assert "is at work" in second.wait(1)
            hosts.switch()
            assert "pool/vm0" not in hosts.away.ringway("doctor", status=None)
            early = hosts.guests[0].disk.submit(Op.FLUSH)
            wait_until(
                lambda: hosts.away.rig.rpc("bdev_get_health", name="pool/vm0")[0]["in_flight"], "it"
            )
            assert not hosts.guests[0].disk.is_done(early), "it is served before it is handed over"
            hosts.monitor.status = "completed"
            assert "runs on far" in command.wait(0)
        hosts.guests[0].disk.finish([early])
        hosts.check(has_moved=True)
        after = hosts.home.rig.describe("pool/vm0")
        for key in "uuid", "num_blocks", "assigned_rate_limits", "claimed_by":
            assert after[key] == before[key]
        disk = hosts.home.rig.controller("vm0")
        assert (disk["backend_specific"]["block"]["serial"], disk["labels"]) == (
            serial,
            {"vm": "web"},
        )


def test_a_disk_keeps_a_serial_that_the_other_host_has_too(hosts):
    serial = hosts.home.rig.controller("vm0")["backend_specific"]["block"]["serial"]
    hosts.away.rig.serve("twin", serial=serial)
    with hosts.migrate() as command:
        hosts.wait_for_qemu(command)
        hosts.switch()
        hosts.monitor.status = "completed"
        command.wait(0)
    assert hosts.guests[0].disk.run(Op.GET_ID, read=20).data == serial.encode()


def test_a_volume_that_is_leaving_takes_no_write_alone(hosts):
    """Not with the link cut and the command gone, nor after a restart."""
    guest, rig = hosts.guests[0], hosts.home.rig
    with hosts.migrate() as command:
        hosts.wait_for_qemu(command)
        os.kill(command.worker(), signal.SIGKILL)
        wait_until(command.has_ended, "the command")
    guest.work()
    guest.verify()
    assert "no `ringway migrate`" in hosts.home.ringway("doctor", status=None)
    hosts.sshd.cut()
    wait_until(lambda: not hosts.home.client.bdev_lvol_get_transits()[0]["job"], "the link to end")
    write = guest.disk.submit(Op.WRITE, 0, b"w" * 512)
    for end in rig.daemon.kill, rig.daemon.stop:
        wait_until(lambda: rig.rpc("bdev_get_health", name="pool/vm0")[0]["in_flight"], "the write")
        assert not guest.disk.is_done(write)
        assert "--resolve" in hosts.home.ringway("doctor", status=None)
        assert rig.rpc("bdev_get_health", name="pool/vm0")[0]["reason"] == "in_transit"
        hosts.crash(hosts.home, end)
    with hosts.migrate("--resolve", "--wait=0") as command:
        assert "its I/O may be waiting" in command.wait(1)
    assert not guest.disk.is_done(write), "the other host may have kept its copy"
    hosts.sshd.restore()
    with hosts.migrate("--resolve") as command:
        command.wait(0)
    guest.disk.finish([write])
    guest.contents[:512] = b"w" * 512
    hosts.check(has_moved=False)


def test_a_misfit_is_refused_before_anything_is_copied(hosts):
    home, away = hosts.home, hosts.away
    away.client.bdev_lvol_create("pool", "vm0", 1)
    away.rig.serve("vm1")
    home.rig.serve("local")
    home.rig.connect("local")
    home.serve("pool/plain", 1, "plain")
    home.client.bdev_lvol_clone_bdev(home.rig.bdev("image"), "pool", "lazy")
    home.rig.export("lazy", "pool/lazy", migratable=True)
    home.rig.connect("lazy")
    home.rig.rpc("bdev_set_qos_group", name="gold", rw_ios_per_sec=50000)
    home.rig.rpc("bdev_set_qos_limit", name="pool/vm0", group="gold")
    with hosts.migrate() as command:
        output = command.wait(1)
    for words in "volume pool/vm0 already", "disk 'vm1' already", "'local' is neither", "'gold'":
        assert words in output
    assert "pool/lazy still reads from bdev 'image'; inflate it first" in output
    assert "'plain' can migrate only if it is created as migratable" in output
    assert not home.client.job_get_jobs()
    hosts.sshd.cut()
    with hosts.migrate() as command:
        assert "ssh cannot reach far" in command.wait(1)


def test_a_domain_that_cannot_go_safely_is_refused(hosts, tmp_path):
    """virsh has a driver that takes a host's domains from a file."""
    (tmp_path / "node.xml").write_text(
        "<node><domain type='test'><name>vm</name><memory>8192</memory><os><type>hvm</type></os>"
        "<devices><disk type='file'><source file='/srv/vm.img'/><target dev='vdb'/></disk>"
        "</devices></domain></node>"
    )
    daemons, here = (hosts.home.rig.daemon, hosts.away.rig.daemon), f"test://{tmp_path}/node.xml"
    for words, there, options in [
        ("also writes to vdb", "test:///default", []),
        ("runs a domain 'vm' already", here, []),
        ("--postcopy cannot be used", "test:///default", ["--", "--postcopy"]),
    ]:
        uris = "-c", here, "--remote-connect", there
        with migrating(hosts.sshd, *daemons, "vm", *uris, *options) as command:
            assert words in command.wait(1)
    assert not hosts.home.client.job_get_jobs()


def test_the_daemon_refuses_steps_out_of_order(hosts):
    home, away = hosts.home.rig, hosts.away.rig
    path, move = away.daemon.dir / "in", {"id": str(uuid.uuid4()), "vm": str(uuid.uuid4())}
    like = {"lvs_name": "pool", "lvol_name": "v", "size": 1 << 20, "block_size": 512}
    like |= {"lvol_uuid": home.describe("pool/vm0")["uuid"], "socket": str(path)}
    with refused(-errno.EEXIST, "already has"):
        home.rpc("bdev_lvol_receive", **like, **move)
    away.rpc("bdev_lvol_receive", **like, **move)
    with refused(INVALID_PARAMS, "is arriving"):
        away.rpc("bdev_lvol_advance", name="pool/v", id=move["id"], state="handed_over")
    with refused(INVALID_PARAMS, "only a part"):
        away.rpc("bdev_lvol_resolve_transit", name="pool/v", id=move["id"], keep=True)
    with refused(-errno.ESTALE, "are expected"):
        home.rpc("bdev_lvol_send", name="pool/vm0", uri=f"nbd+unix:///?socket={path}", **move)
    hosts.check(has_moved=False)


def test_a_scsi_controller_and_a_thick_volume_go_to_another_store(hosts):
    home, away = hosts.home, hosts.away
    away.client.bdev_lvol_rename_lvstore("pool", "other")
    home.client.bdev_lvol_create(
        "pool",
        "lun",
        1,
        thin_provision=False,
        clear_method="write_zeroes",
        labels={"tenant": "acme"},
    )
    scsi = ScsiRig(home.rig)
    scsi.create("scsi", migratable=True)
    scsi.add("pool/lun", target=3, ctrlr="scsi")
    initiator = scsi.connect("scsi")
    initiator.attentions(at=(3, 0))
    with hosts.migrate("--store=other") as command:
        hosts.wait_for_qemu(command)
        home.client.bdev_lvol_create("pool", "late", 1)
        scsi.add("pool/late", target=4, ctrlr="scsi")
        assert "'scsi' has come, gone or changed" in command.wait(1)
    home.client.bdev_lvol_delete("pool/late", force=True)
    initiator.attentions(at=(3, 0))
    with hosts.migrate("--store=other") as command:
        hosts.wait_for_qemu(command)
        initiator.write(0, b"s" * 512, at=(3, 0))
        hosts.switch()
        hosts.monitor.status = "completed"
        command.wait(0)
    assert home.rig.rpc("vhost_get_controllers") == []
    initiator = ScsiRig(away.rig).connect("scsi")
    initiator.attentions(at=(3, 0))
    assert initiator.read(0, at=(3, 0)) == b"s" * 512
    lun = away.volumes()["other/lun"]
    assert (lun["is_thin_provisioned"], lun["clear_method"]) == (False, "write_zeroes")
    assert lun["labels"] == {"tenant": "acme"}


def test_what_changes_during_the_copy_is_not_left_behind(hosts):
    home = hosts.home

    def during_the_copy(change):
        hosts.wait_for_copy()
        change()
        hosts.release_copy()

    with hosts.migrate_slowly() as command:
        during_the_copy(lambda: home.serve("pool/late", 1, "late", migratable=True))
        assert "'late' has come" in command.wait(1)
    home.rig.rpc("vhost_delete_controller", ctrlr="late", force=True)
    home.client.bdev_lvol_delete("pool/late")
    with hosts.migrate_slowly() as command:
        limit = {"name": "pool/vm0", "rw_ios_per_sec": 70000}
        during_the_copy(lambda: home.rig.rpc("bdev_set_qos_limit", **limit))
        hosts.wait_for_qemu(command)
        hosts.switch()
        hosts.monitor.status = "completed"
        command.wait(0)
    hosts.check(has_moved=True)
    assert hosts.home.rig.describe("pool/vm0")["assigned_rate_limits"]["rw_ios_per_sec"] == 70000


def test_only_the_host_that_a_vm_was_sent_to_can_resolve_it(hosts, start_rig):
    """Its old QEMU and the command are both gone, as after a crash of the first host."""
    with hosts.migrate() as command:
        hosts.wait_for_qemu(command)
        os.kill(command.worker(), signal.SIGKILL)
        wait_until(command.has_ended, "the command")
    hosts.switch()
    hosts.monitor.path.unlink()
    with hosts.migrate("--resolve", "--wait=0", to=start_rig().daemon) as command:
        assert "was sent to another host" in command.wait(1)
    assert set(hosts.home.transits().values()) == {"leaving"}
    with hosts.migrate("--resolve") as command:
        assert "is on far" in command.wait(0)
    hosts.check(has_moved=True)


def test_a_disk_that_is_plugged_in_after_the_copy_is_not_left_behind(hosts):
    home = hosts.home
    home.client.bdev_lvol_create("pool", "late", 1)
    home.rig.export("late", "pool/late", migratable=True)

    def plug_in():
        if hosts.away.transits():
            hosts.monitor.on_question = lambda: None
            home.rig.connect("late")

    hosts.monitor.on_question = plug_in
    with hosts.migrate() as command:
        assert "'late' has come" in command.wait(1)
    assert hosts.monitor.status is None


def test_a_source_is_not_revived_once_the_other_host_has_kept_its_copy(hosts):
    """The first host was given up for lost, and has come back and started the VM."""
    with hosts.migrate() as command:
        hosts.wait_for_qemu(command)
        os.kill(command.worker(), signal.SIGKILL)
        wait_until(command.has_ended, "the command")
    hosts.crash(hosts.home)
    hosts.monitor.status = None
    for name in "pool/vm0", "pool/vm1":
        hosts.away.ringway("volume", "resolve", name, "--keep", "--destroy-data")
    for options in ["--resolve"], []:
        with hosts.migrate(*options) as command:
            assert "pool/vm0 is out of date" in command.wait(1)
    assert hosts.home.transits() == {"pool/vm0": "leaving", "pool/vm1": "leaving"}
    for name in "pool/vm0", "pool/vm1":
        hosts.home.ringway("volume", "resolve", name, "--discard", "--destroy-data", "--force")
    assert (hosts.home.volumes(), len(hosts.away.volumes())) == ({}, 2)


def test_an_offer_of_migration_waits_for_a_new_connection_with_running_queues():
    def disk(*sessions):
        listed = [{"vid": vid, "negotiated": True, "started": runs} for vid, runs in sessions]
        return [{"ctrlr": "vm0", "sessions": listed}]

    client, stages = Mock(), [disk((1, True)), disk(), disk((2, False)), disk((2, True))]
    client.vhost_get_controllers.side_effect = stages
    disks.offer_migration(client, stages[0], True)
    assert client.vhost_get_controllers.call_count == len(stages)
