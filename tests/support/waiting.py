"""Waiting with a deadline."""

import time

# Generous, because the machine may be loaded. Only a failing test waits this long.
DEADLINE = 30.0


def wait_until(condition, what, timeout=DEADLINE):
    """Return condition()'s first true value, or fail saying `what` did not happen."""
    deadline = time.monotonic() + timeout
    pause = 0.0002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s for {what}")
        time.sleep(pause)
        pause = min(pause * 2, 0.02)
    return value
