"""`ringway-perf vhost --reconnect` across restarts of the daemon."""

import signal

import pytest

from perf import tool
from support.waiting import wait_until


@pytest.fixture
def daemon(start_daemon, tmp_path):
    daemon = start_daemon("--state-dir", tmp_path / "state")
    with (tmp_path / "disk").open("wb") as file:
        file.truncate(8 * tool.MIB)
    daemon.rpc("bdev_uring_create", name="disk", filename=str(tmp_path / "disk"))
    daemon.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="disk", packed_ring=True)
    return daemon


def wait_for_writes(daemon):
    def writes():
        return daemon.rpc("bdev_get_iostat", name="disk")["bdevs"][0]["num_write_ops"]

    wait_until(lambda: writes() > 200, "writes")


def test_a_verifying_run_rides_through_stops_and_crashes(daemon, packed):
    flags = ["--reconnect", "--interrupts", "--json", "-t", 600, *["--packed"] * packed]
    with tool.started("vhost", *tool.VERIFIED_MIX, *flags, daemon.socket("vm")) as perf:
        for end in (daemon.stop, daemon.kill, daemon.kill):
            wait_for_writes(daemon)
            end()
            daemon.start()
        wait_for_writes(daemon)
        [session] = daemon.rpc("vhost_get_controllers")[0]["sessions"]
        assert session["pid"] == perf.process.pid
        perf.process.send_signal(signal.SIGINT)
        assert perf.result()["total"]["blocks_read_back"] > 0


def test_a_target_that_stays_away_fails_the_run(daemon):
    flags = ["--reconnect", "--interrupts", "--timeout=5", "-t", 600]
    with tool.started("vhost", *tool.VERIFIED_MIX, *flags, daemon.socket("vm")) as perf:
        wait_for_writes(daemon)
        daemon.kill()
        assert "did not come back" in perf.failure()


def test_it_needs_the_in_flight_record(daemon):
    with tool.started("vhost", "--reconnect", "--no-inflight", daemon.socket("vm")) as perf:
        assert "needs an in-flight record" in perf.failure()
