"""Usage for billing: the daemon's accounts, `ringway usage` and their metrics."""

from errno import EBUSY, ENOENT

import pytest

from python.metrics import Metrics, promtool
from scsi.rig import ScsiRig
from support.blk import IOERR, Op
from support.rig import INVALID_PARAMS, refused
from support.waiting import wait_until

KIB4 = bytes(4096)


def write(op, disk, count):
    guest = op.rig.connect(disk)
    for number in range(count):
        guest.write(8 * number, KIB4)
    op.rig.disconnect()
    op.rig.wait_sessions(0, disk)


def writes(op):
    """As reported now, with no save."""
    return [(a["ctrlr"], a["writes"], bool(a["closed"])) for a in op.rpc("vhost_get_usage")]


def rows(op, flags=""):
    return {row["name"]: row["writes"] for row in op.json(f"usage {flags}")["rows"]}


def test_only_a_guests_successful_requests_count(pool):
    pool.ok("volume create pool/a 8M --disk vm0")
    guest = pool.rig.connect()
    guest.write(0, bytes(3 << 20))
    guest.read(0, 512)
    guest.flush()
    assert guest.run(Op.WRITE, 1 << 30, KIB4).status == IOERR
    pool.ok("volume snapshot pool/a s")
    pool.ok("volume export pool/s {dir}/copy.raw")
    pool.rpc("bdev_reset_iostat")
    (row,) = pool.json("usage")["rows"]
    counts = {"reads": 1, "writes": 1, "bytes_read": 512, "bytes_written": 3 << 20}
    assert row == {"name": None, "disks": ["vm0"], **counts, "size": 8 << 20, "allocated": 0}


def test_a_scsi_controller_counts_for_all_its_luns(op):
    scsi = ScsiRig(op.rig)
    initiator = scsi.serve(op.rig.bdev("a"))
    scsi.add(op.rig.bdev("b"), 1)
    initiator.attentions(at=(1, 0))
    initiator.write(0, KIB4)
    initiator.write(0, KIB4, at=(1, 0))
    initiator.read(0, 2)
    (row,) = op.json("usage")["rows"]
    assert [row[key] for key in ("writes", "bytes_written", "bytes_read", "size")] == [
        *(2, 8192, 1024, 8 << 20)
    ]


def test_a_figure_that_was_reported_never_falls(op):
    op.rig.serve(kind="aio", labels={"vm": "web"})
    write(op, "vm0", 3)
    write(op, "vm0", 2)
    op.daemon.restart()
    assert writes(op) == [("vm0", 5, False)]
    write(op, "vm0", 4)
    assert rows(op) == {"web": 9}
    write(op, "vm0", 1)
    ((_, reported, _),) = writes(op)
    op.rig.crash()
    ((_, kept, _),) = writes(op)
    assert 9 <= reported <= kept <= 10
    write(op, "vm0", 7)
    assert rows(op) == {"web": kept + 7}


def test_traffic_is_saved_unasked(op):
    op.rig.serve()
    write(op, "vm0", 3)
    wait_until(lambda: writes(op) == [("vm0", 3, False)], "the next save")
    op.rig.crash()
    assert writes(op) == [("vm0", 3, False)]


def test_a_missing_disk_keeps_its_account_until_it_is_given_up(op):
    op.rig.serve(kind="aio")
    write(op, "vm0", 3)
    op.daemon.stop()
    op.rig.file().unlink()
    op.daemon.start()
    assert (rows(op), writes(op)) == ({None: 3}, [("vm0", 3, False)])
    op.rpc("state_forget", ctrlr="vm0")
    assert (rows(op), writes(op)) == ({None: 3}, [("vm0", 3, True)])


def test_traffic_stays_with_the_labels_that_it_had(op):
    op.rig.serve(labels={"tenant": "acme"})
    write(op, "vm0", 3)
    op.rpc("vhost_controller_set_labels", ctrlr="vm0", labels={"tenant": "bolt"})
    write(op, "vm0", 2)
    op.rpc("vhost_delete_controller", ctrlr="vm0")
    op.rig.export("vm0", "vm0-disk", labels={"tenant": "cog"})
    write(op, "vm0", 1)
    op.daemon.restart()
    assert rows(op, "--by tenant") == {"acme": 3, "bolt": 2, "cog": 1}
    assert rows(op, "--by tenant -l tenant=acme --forget") == {"acme": 3}
    assert "acme" not in (op.folder / "state/usage").read_text()
    with refused(-EBUSY, "is open"):
        op.rpc("vhost_forget_usage", ids=[each["id"] for each in op.rpc("vhost_get_usage")])
    with refused(INVALID_PARAMS, "list of strings"):
        op.rpc("vhost_forget_usage", ids=[1])
    op.rig.crash()
    assert rows(op, "--by tenant") == {"bolt": 2, "cog": 1}


def test_a_disk_is_billed_by_its_volumes_labels_too(pool):
    labels = {"tenant": "acme", "vm": "overruled"}
    pool.rpc("bdev_lvol_create", lvs_name="pool", lvol_name="a", size_in_mib=4, labels=labels)
    pool.ok("disk create vm0 pool/a --label vm=web")
    write(pool, "vm0", 3)
    pool.daemon.restart()
    assert len(pool.rpc("vhost_get_usage")) == 1
    pool.rpc("bdev_lvol_set_labels", name="pool/a", labels={"tenant": "bolt"})
    write(pool, "vm0", 1)
    assert (rows(pool, "--by tenant"), rows(pool)) == ({"acme": 3, "bolt": 1}, {"web": 4})


def test_a_name_that_changes_hands_just_before_a_crash_gets_a_new_account(op):
    op.rig.serve(labels={"vm": "old"})
    write(op, "vm0", 3)
    assert rows(op) == {"old": 3}
    op.rpc("vhost_delete_controller", ctrlr="vm0")
    op.rig.export("vm0", "vm0-disk", labels={"vm": "new"})
    op.rig.crash()
    write(op, "vm0", 1)
    assert rows(op) == {"old": 3, "new": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bill_has_what_came_since_the_last(op, encoding):
    for disk, vm in (("a", "web"), ("b", "web"), ("c", "db")):
        op.rig.serve(disk, labels={"vm": vm})
        write(op, disk, 2)
    (op.folder / "last").write_text(op.ok("usage --json"), encoding, newline="\r\n")
    write(op, "a", 5)
    op.rpc("vhost_delete_controller", ctrlr="a")
    assert rows(op, "--since {dir}/last") == {"web": 5, "db": 0}
    assert [line.split()[:5] for line in op.ok("usage").splitlines()] == [
        ["VM", "DISKS", "READS", "WRITES", "READ"],
        ["db", "c", "0", "2", "0"],
        ["web", "a,", "b", "0", "9"],
    ]


def test_an_unfit_earlier_report_is_refused(op):
    for text in ("", "[]", '{"selector": "", "accounts": [{"id": "x", "reads": "1"}]}'):
        op.refused("usage --since -", "is not what", stdin=text)
    op.refused("usage --since -", "--selector vm=a", stdin=op.ok("usage -l vm=a --json"))


def test_figures_stand_still_while_they_cannot_be_saved(op):
    op.rig.serve()
    write(op, "vm0", 1)
    assert rows(op) == {None: 1}
    state = op.folder / "state"
    state.rename(away := op.folder / "away")
    write(op, "vm0", 2)
    with refused(-ENOENT, "cannot save the disks' usage"):
        op.rpc("vhost_save_usage")
    assert writes(op) == [("vm0", 1, False)]
    away.rename(state)
    assert rows(op) == {None: 3}


def test_a_damaged_file_is_kept_and_stops_no_disk(op):
    op.rig.serve()
    write(op, "vm0", 1)
    op.daemon.stop()
    path = op.folder / "state/usage"
    path.write_text(text := path.read_text()[:-9])
    op.daemon.start()
    write(op, "vm0", 2)
    assert rows(op) == {None: 2}
    assert [kept.read_text() for kept in path.parent.glob("usage.damaged.*")] == [text]


def test_without_a_state_folder_the_figures_are_live(rig):
    rig.disk().verify()
    assert [(a["reads"], a["writes"]) for a in rig.rpc("vhost_get_usage")] == [(1, 1)]


def test_the_exporter_has_each_account(op):
    op.rig.serve(labels={"vm": "web", "tenant": "acme"})
    write(op, "vm0", 2)
    op.rpc("vhost_delete_controller", ctrlr="vm0")
    (account,) = op.json("usage")["accounts"]
    promtool("check", "metrics", stdin=(text := op.ok("exporter --once")))
    value = Metrics(text)
    assert value("usage_bytes_total", account=account["id"], vm="web", op="write") == 8192
    assert value("usage_label_info", account=account["id"], key="tenant", value="acme") == 1
