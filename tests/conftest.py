"""Fixtures for every test folder."""

from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("support")

from support.daemon import Daemon  # noqa: E402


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
