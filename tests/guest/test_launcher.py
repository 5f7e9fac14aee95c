"""ringway_vm itself. Every other guest test relies on it to notice a failure."""

import signal

import pytest

from ringway_vm import CommandError, DeadlineError, Disk, Guest, GuestError, Machine, Result
from ringway_vm.fio import Fio
from support.waiting import wait_until


@pytest.fixture(scope="module")
def guest():
    with Guest(Machine(modules=["brd rd_nr=1 rd_size=2048"])) as guest:
        yield guest


def test_a_command_returns_its_status_and_output(guest):
    result = guest.run("printf '%s\\n' 'a\\n  é'\necho b >&2; exit 3", check=False)
    assert result == Result(3, "a\\n  é\n", "b\n")


def test_a_failure_in_a_pipeline_is_an_error(guest):
    with pytest.raises(CommandError, match="No such file"):
        guest.run("cat /missing | cat; true")


def test_a_command_is_killed_at_its_deadline(guest):
    with pytest.raises(DeadlineError):
        guest.run("sleep 1000 | sleep 1000", timeout=0.5)
    # The shell's end is reported at once, and its children may take a moment longer.
    wait_until(
        lambda: "sleep" not in guest.run("cat /proc/[0-9]*/comm", check=False).stdout,
        "the command's children to end",
    )


def test_background_commands_keep_their_output_apart(guest):
    sleeper = guest.start("sleep 1000")
    jobs = {last: guest.start(f"seq {last}") for last in (20000, 20001, 20002)}
    for last, job in jobs.items():
        assert job.wait().stdout.split() == [str(n + 1) for n in range(last)]
    assert sleeper.running()
    sleeper.send_signal(signal.SIGTERM)
    assert sleeper.wait(check=False).status == 128 + signal.SIGTERM


def test_only_the_shared_folder_takes_writes_to_the_host(guest, tmp_path):
    (tmp_path / "file").write_text("host\n")
    guest.run(f"cp {tmp_path}/file /shared/copy; echo guest >{tmp_path}/file")
    assert (guest.shared / "copy").read_text() == "host\n"
    assert (tmp_path / "file").read_text() == "host\n"


def test_modules_load_at_boot_and_later(guest):
    assert guest.run("blockdev --getsize64 /dev/ram0").stdout == f"{2 << 20}\n"
    guest.run("modprobe loop")
    assert "loop: module loaded" in guest.kernel_log()


def test_qmp_has_results_events_and_errors(guest):
    guest.qmp.call("stop")
    assert guest.qmp.call("query-status")["status"] == "paused"
    guest.qmp.call("cont")
    assert guest.qmp.wait_event("RESUME") == {}
    with pytest.raises(GuestError, match="nothing"):
        guest.qmp.call("device_del", id="nothing")


def test_qemu_failing_to_start_is_reported(tmp_path):
    with pytest.raises(GuestError, match=r"(?s)QEMU exited.*No such file"):
        Guest(Machine(disks=[Disk(tmp_path / "missing", reconnect=False)]))


def test_fio_notices_a_disk_that_loses_data(guest):
    guest.run("modprobe null_blk gb=1")
    with pytest.raises(CommandError, match="verify: bad"):
        Fio(guest, "/dev/nullb0", size_mib=1).wait()
    load = Fio(guest, "/dev/nullb0", size_mib=1, verify_backlog=4)
    wait_until(lambda: not load.job.running(), "fio to fail")
    with pytest.raises(GuestError, match="fio failed"):
        load.stop()
