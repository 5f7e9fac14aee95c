"""Snapshots by policy."""

import calendar
import time

import pytest

from ringway.client import Client
from ringway.retention import Policy

HOUR, DAY = 3600, 86400
#: A Wednesday.
NOON = calendar.timegm((2026, 3, 4, 12, 0, 0))


def test_a_policy_keeps_the_newest_of_each_hour_day_and_week():
    taken = list(range(NOON - 30 * DAY, NOON + 1, HOUR // 2))
    reasons = Policy.parse("2h3d3w").reasons([*taken, NOON + DAY], NOON)
    times = (time.strftime("%a %d %H:%M", time.gmtime(each)) for each in [*taken, NOON + DAY])
    assert {when: why for when, why in zip(times, reasons, strict=True) if why} == {
        "Sun 22 23:30": ["weekly"],
        "Sun 01 23:30": ["weekly"],
        "Mon 02 23:30": ["daily"],
        "Tue 03 23:30": ["daily"],
        "Wed 04 11:30": ["hourly"],
        "Wed 04 12:00": ["hourly", "daily", "weekly"],
        "Thu 05 12:00": ["dated ahead"],
    }
    assert Policy(daily=2).reasons([0, DAY, 2 * DAY], NOON) == [[], ["daily"], ["daily"]]
    assert not Policy(daily=1, weekly=1).is_due([NOON - 12 * HOUR], NOON)
    assert Policy(daily=1, weekly=1).is_due([NOON - 12 * HOUR - 1], NOON)


@pytest.mark.parametrize("text", ["", "0h", "7", "7d24h", "1000d", "daily"])
def test_what_is_no_policy(text):
    with pytest.raises(ValueError, match="24h7d4w"):
        Policy.parse(text)


class Clock:
    """The command's time, and the dates of the snapshots that it is shown."""

    def __init__(self, monkeypatch):
        self.now, dates, real = NOON, {}, Client.bdev_lvol_get_lvols

        def dated(client, *arguments, **options):
            volumes = real(client, *arguments, **options)
            return [v | {"created": dates.setdefault(v["uuid"], self.now)} for v in volumes]

        monkeypatch.setattr(Client, "bdev_lvol_get_lvols", dated)
        monkeypatch.setattr("ringway.commands.snapshot.time", self)

    strftime, gmtime = staticmethod(time.strftime), staticmethod(time.gmtime)

    def time(self):
        return self.now


def snapshots(op, volume):
    rows = op.json(f"snapshot list pool/{volume}")
    return [row["name"].partition("@")[2].removeprefix("auto-202603") for row in rows]


def test_each_volume_can_have_a_snapshot_of_one_name(pool):
    for name in "abc":
        pool.ok(f"volume create pool/{name} 1M")
    pool.ok("volume snapshot pool/c nightly")
    pool.refused("volume snapshot pool/a nightly", "`ringway snapshot create pool/a nightly`")
    for name in "ab":
        assert pool.json(f"snapshot create pool/{name} nightly")["name"] == f"pool/{name}@nightly"
    pool.refused("snapshot create pool/a nightly", "already")
    pool.refused("volume delete pool/c@nightly --destroy-data", "is called pool/nightly")
    pool.ok("volume rename pool/b d")
    for volume, snapshot in (("a", "a@nightly"), ("c", "nightly"), ("d", "b@nightly")):
        for given in ("nightly", f"pool/{volume}@nightly"):
            rolled = pool.json(f"volume rollback pool/{volume} {given} --destroy-data")
            assert rolled["clone_of"] == f"pool/{snapshot}"


def test_the_timer_s_command_spares_backup_bases_and_what_it_did_not_take(pool, monkeypatch):
    clock = Clock(monkeypatch)
    pool.ok("volume create pool/a 1M")
    pool.ok("volume create pool/b 1M")
    pool.ok("snapshot create pool/a upgrade")
    assert pool.json("snapshot policy pool/a --daily 2") == [
        {"name": "pool/a", "hourly": 0, "daily": 2, "weekly": 0}
    ]

    def next_day():
        clock.now += DAY
        return [(row["action"], row["name"][-7:]) for row in pool.json("snapshot take --prune")]

    def export(day, since=""):
        since = since and f"--since auto-202603{since}-1200"
        return f"volume export pool/a@auto-202603{day}-1200 {{dir}}/{day}.qcow2 {since}"

    assert next_day() == [("take", "05-1200")]
    assert pool.json("snapshot take") == []
    pool.ok(export("05"))
    assert next_day() == [("take", "06-1200")]
    assert next_day() == [("take", "07-1200")]
    pool.ok("disk create look pool/a@auto-20260306-1200")
    assert next_day() == [("take", "08-1200")]
    pool.ok("disk delete look")
    (pool.folder / "08.qcow2").touch()
    pool.refused(export("08", since="05"), "exists")
    pool.ok(export("07", since="05"))
    assert next_day() == [("take", "09-1200"), ("delete", "06-1200")]
    pool.ok(export("09", since="07"))
    assert next_day() == [("take", "10-1200"), ("delete", "05-1200"), ("delete", "08-1200")]

    line = "snapshot prune --all --hourly 1"
    pool.refused(line, "pool/a@upgrade", "--destroy-data")
    assert [row["reasons"] for row in pool.json(f"{line} --dry-run")] == [
        [],
        ["base of a backup"],
        ["base of a backup"],
        ["hourly"],
    ]
    assert snapshots(pool, "a") == ["upgrade", "07-1200", "09-1200", "10-1200"]
    pool.ok(f"{line} --destroy-data")
    assert (snapshots(pool, "a"), snapshots(pool, "b")) == (["07-1200", "09-1200", "10-1200"], [])

    pool.ok("volume import {dir}/05.qcow2 pool/back")
    pool.ok("snapshot create pool/back mine")
    assert pool.json("snapshot list pool/back")[0]["taken_by"] == "hand"


def test_one_volume_s_trouble_costs_no_other_its_snapshot(pool):
    long_names = ["x" * 62 + end for end in "12"]
    for name in long_names:
        pool.ok(f"volume create pool/{name} 1M --label keep-snapshots=1h")
    pool.refused("volume create pool/typo 1M --label keep-snapshots=daily", "is no policy")
    pool.daemon.client.bdev_lvol_create("pool", "typo", 1, labels={"keep-snapshots": "daily"})
    pool.ok("volume create pool/thick 1M --thick --disk vm0 --label keep-snapshots=1h,tenant=a")
    pool.ok("quota set pool tenant=a 1M")
    pool.rig.connect("vm0").verify()
    result = pool.run("snapshot take")
    assert result.exit_code == 1
    assert "pool/typo: keep-snapshots=daily is no policy" in result.stderr
    assert "pool/thick: " in result.stderr
    taken_of = [row["snapshot_of"] for row in pool.json("snapshot list")]
    assert taken_of == [f"pool/{name}" for name in long_names]
