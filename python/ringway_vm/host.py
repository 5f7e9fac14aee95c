"""The host's programs, and the folder that keeps what is slow to make."""

import os
import shutil
import subprocess
from pathlib import Path

from .errors import DeadlineError, GuestError

QEMU = "qemu-system-x86_64"
BUILD = Path(__file__).resolve().parents[2] / "build"


def cache_folder() -> Path:
    """In a checkout it is build/guest, and otherwise in the user's cache."""
    if chosen := os.environ.get("RINGWAY_VM_CACHE"):
        return Path(chosen).resolve()
    if (BUILD.parent / "python" / "pyproject.toml").exists():
        return (BUILD / "guest").resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ringway" / "guest"


def find_program(name: str | Path) -> Path:
    """Looks in the sbin folders too, which a normal user's PATH leaves out."""
    found = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if found is None:
        raise GuestError(f"{name} was not found; scripts/install-packages installs what is needed")
    return Path(found).absolute()


def run(
    program: str, *args: str | Path, cwd: Path | None = None, stdin: bytes = b"", timeout: int = 900
) -> bytes:
    """Returns a host program's output, or raises GuestError with its complaint."""
    shown = " ".join(map(str, [program, *args]))
    try:
        done = subprocess.run(
            [find_program(program), *args],
            cwd=cwd,
            input=stdin,
            capture_output=True,
            timeout=timeout,
            env=os.environ | {"LC_ALL": "C"},
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise DeadlineError(f"{shown} did not finish in {timeout} s") from None
    if done.returncode != 0:
        raise GuestError(f"{shown} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
