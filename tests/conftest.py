"""Fixtures for every test folder."""

import resource
import signal
from contextlib import ExitStack, closing

import pytest

pytest.register_assert_rewrite("support", "images.host", "nvme.lab", "nvme.simulated")

from support.daemon import TRANSPORT, Daemon  # noqa: E402
from support.rig import ONE_CORE, Rig  # noqa: E402

# A shell's background job ignores SIGINT, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    """With RINGWAY_TRANSPORT=dpdk, leave out what that transport does not promise."""
    if TRANSPORT != "own":
        left_out = [item for item in items if item.get_closest_marker("own_transport")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def start_daemon():
    """Start daemons: start_daemon(*args, start=True, **options), with the options of Daemon.

    Each must end cleanly, with no sanitizer report. pytest shows its log if the test fails.
    """
    with ExitStack() as stack:

        def start(*args, start=True, **options):
            daemon = Daemon(*args, **options)
            stack.callback(daemon.close)
            stack.callback(lambda: print(daemon.log()))
            return daemon.start() if start else daemon

        yield start


@pytest.fixture
def daemon(start_daemon):
    """A running daemon, built with sanitizers and the test_fault_* methods."""
    return start_daemon()


@pytest.fixture
def start_rig(start_daemon, tmp_path):
    """Like start_daemon, but returns a Rig: for tests that need flags, or end the daemon."""
    with ExitStack() as stack:

        def start(*args, **options):
            rig = Rig(start_daemon(*args, **options), tmp_path)
            stack.callback(rig.disconnect)
            return rig

        yield start


@pytest.fixture(scope="module")
def shared_daemon(request):
    """A file's DAEMON_OPTIONS, if it has any, are those of Daemon."""
    with closing(Daemon(*ONE_CORE, **getattr(request.module, "DAEMON_OPTIONS", {}))) as daemon:
        yield daemon


@pytest.fixture
def rig(shared_daemon, tmp_path):
    """A Rig on an empty one-core daemon. A file's tests share the process, which saves time."""
    if not shared_daemon.process:
        shared_daemon.start()
    log_start = len(shared_daemon.log())
    rig = Rig(shared_daemon, tmp_path)
    yield rig
    try:
        rig.clear()
    except BaseException:
        # The next test gets a new process.
        shared_daemon.process.kill()
        shared_daemon.wait()
        raise
    finally:
        print(shared_daemon.log()[log_start:])


@pytest.fixture(params=[False, True], ids=["split", "packed"])
def packed(request):
    """Runs a test on both ring layouts."""
    return request.param


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 16384:
        pytest.skip("the hard limit on open files is below 16384")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
