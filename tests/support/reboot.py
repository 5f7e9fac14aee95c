"""For a daemon that opens what a power cut has left, and so must see that the host has booted."""

import subprocess
import uuid

import pytest


def another_boot(folder):
    """A Daemon's `prefix`."""
    if subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("another boot id needs a mount namespace")
    (boot := folder / "boot_id").write_text(f"{uuid.uuid4()}\n")
    script = 'mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@"'
    return ("unshare", "--mount", "sh", "-c", script, boot)
