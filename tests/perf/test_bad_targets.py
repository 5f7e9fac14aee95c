"""Whatever a target gets wrong fails the run, with a message that says what."""

import pytest

from perf import tool
from perf.mock_target import mock_target

ONE_BATCH = ("--depth=4", "--count=4")


def test_a_target_with_no_fault_passes():
    with mock_target(complete=reversed) as socket:
        total = tool.result("vhost", socket, *ONE_BATCH)["total"]
    assert (total["reads"], total["kicks"]) == (4, 1)
    assert not total["event_idx"]
    assert not total["inflight"]


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"status": 1}, "status 1 (IOERR)"),
        ({"status": 2}, "status 2 (UNSUPP)"),
        ({"status": None}, "never written"),
        ({"complete": lambda ids: [4]}, "completed id 4, which is unknown"),
        ({"complete": lambda ids: [1 << 16]}, "completed id 65536, which is unknown"),
        ({"complete": lambda ids: [ids[0], *ids]}, "a doubled completion"),
        ({"extra_at_stop": True}, "completed more requests than it was sent"),
    ],
)
def test_a_wrong_completion_fails(faults, message):
    with mock_target(**faults) as socket:
        error = tool.failure("vhost", socket, *ONE_BATCH)
    assert message in error
    assert socket in error


@pytest.mark.parametrize(
    ("complete", "flags"),
    [
        pytest.param(lambda ids: ids[1:], [], id="lost-request"),
        pytest.param(lambda ids: [], ["--interrupts"], id="asleep"),
    ],
)
def test_a_stall_fails(complete, flags):
    with mock_target(complete=complete) as socket:
        error = tool.failure("vhost", socket, *ONE_BATCH, "--timeout=1.5", *flags)
    assert "stalled: a read at offset" in error


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--packed", "offers no packed rings"),
        ("--queues=2", "--queues is 2, and the target offers 1"),
        ("--flush-percent=1", "offers no flush"),
        ("--block-size=2M", "lower --block-size"),
        ("--size=2M", "--size is more than the disk's 1048576 bytes"),
    ],
)
def test_what_the_target_lacks_is_named(flag, message):
    with mock_target() as socket:
        assert message in tool.failure("vhost", socket, "--depth=1", flag)
