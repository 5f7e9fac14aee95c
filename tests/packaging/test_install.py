"""`make install` and the wheel, used from outside the checkout. tests/fleet/ has the .deb."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.daemon import BUILD, ROOT, built

DEADLINE = 240


def run(*command, cwd="/", **variables):
    """With nothing in the environment that leads back to the checkout."""
    dropped = ("PYTHONPATH", "MAKEFLAGS")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is installed under a DESTDIR, and then moved to its place, as a packager would."""
    built(BUILD / "stage/python.ok")
    folder = tmp_path_factory.mktemp("install")
    prefix, destdir = folder / "prefix", folder / "destdir"
    # Several workers get here at once, so nothing is built again.
    done = ["--assume-old=install-build"]
    run("make", *done, "install-files", f"PREFIX={prefix}", f"DESTDIR={destdir}", cwd=ROOT)
    assert not prefix.exists()
    Path(f"{destdir}{prefix}").rename(prefix)
    assert not [path for path in destdir.rglob("*") if not path.is_dir()]
    return prefix


def serve_a_disk(daemon, ringway, perf, folder):
    (folder / "host.yaml").write_text(
        f"bdevs: [{{name: file, type: uring, path: {folder}/disk, size: 1M}}]\n"
        "disks: [{name: vm, bdev: file}]\n"
    )
    run(ringway, "-s", daemon.rpc_socket, "apply", folder / "host.yaml")
    run(perf, "vhost", "--verify", "-r", 50, "--count", 500, "--interrupts", daemon.socket("vm"))
    assert any((folder / "disk").read_bytes())


def test_the_installed_programs_serve_a_disk(prefix, start_daemon, tmp_path):
    daemon = start_daemon(program=prefix / "sbin/ringwayd")
    serve_a_disk(daemon, prefix / "bin/ringway", prefix / "bin/ringway-perf", tmp_path)
    versions = [run(prefix / name, "--version") for name in ("sbin/ringwayd", "bin/ringway")]
    assert len({version.split()[1] for version in versions}) == 1


def test_the_wheel_serves_a_disk(start_daemon, tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", "*.egg-info", "build")
    shutil.copytree(ROOT / "python", tmp_path / "source", ignore=ignored)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path / "source")
    shutil.rmtree(tmp_path / "source")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(*pip, "--python", python, "install", "--no-compile", *tmp_path.glob("*.whl"))

    ringway = python.with_name("ringway")
    # This imports every verb, without the extras.
    assert "apply" in run(ringway, "--help")
    serve_a_disk(start_daemon(release=True), ringway, built(BUILD / "ringway-perf"), tmp_path)


def test_the_manual_pages_have_every_verb_and_flag(prefix):
    def manual(name):
        text = run(
            "groff", "-man", "-Tascii", "-P-cbou", "-ww", "-rHY=0", prefix / "share/man" / name
        )
        assert not re.search(r"troff:.*warning", text)
        return text

    def flags(*command):
        return set(re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", run(*command, "--help"), re.MULTILINE))

    ringway, page = prefix / "bin/ringway", manual("man1/ringway.1")
    verbs = [path.stem for path in (ROOT / "python/ringway/commands").glob("[a-z]*.py")]
    assert [verb for verb in verbs if f"ringway {verb.replace('_', '-')}\n" not in page] == []
    assert "ringway nvme bind [OPTIONS] ADDRESS..." in page
    assert [flag for flag in flags(ringway, "apply") - {"--help"} if flag not in page] == []
    page = manual("man8/ringwayd.8")
    assert [flag for flag in flags(prefix / "sbin/ringwayd") if flag not in page] == []
    assert "ringway-perf vhost" in manual("man1/ringway-perf.1")


def test_bash_completes_a_verb(prefix):
    script = f"""source {prefix}/share/bash-completion/completions/ringway
        COMP_WORDS=(ringway resta) COMP_CWORD=1
        _ringway_completion {prefix}/bin/ringway
        echo "${{COMPREPLY[@]}}" """
    assert run("bash", "-c", script).strip() == "restart"


def test_the_units_run_what_was_installed(prefix):
    units = list(prefix.glob("lib/systemd/system/*.service"))
    programs = [re.search(r"ExecStart=(\S+)", unit.read_text())[1] for unit in units]
    assert len(programs) == len(list((ROOT / "packaging/system").glob("*.service")))
    assert all(path.startswith(str(prefix)) and os.access(path, os.X_OK) for path in programs)


@pytest.mark.parametrize(
    ("text", "status", "calls"),
    [
        ("\ufeff# drives\r01:00.0\r\n\r\n 02:00.0  # fast", 0, ["01:00.0 02:00.0"]),
        ("# none\n", 0, []),
        ("gone\n02:00.0\n", 1, ["gone 02:00.0", "gone", "02:00.0"]),
    ],
    ids=["together", "empty", "one-missing"],
)
def test_the_list_of_drives_to_bind_at_boot(prefix, tmp_path, text, status, calls):
    """tests/fleet/ binds a drive. Here the command is a mock, which must not touch this host's."""
    mock, log, drives = tmp_path / "ringway", tmp_path / "calls", tmp_path / "drives"
    mock.write_text(f'shift 5; echo "$*" >>{log}; [ "$1" != gone ]')
    log.touch()
    drives.write_text(text, newline="")
    script = (prefix / "libexec/ringway/bind-drives").read_text()
    script = script.replace(f"{prefix}/bin/ringway", f"sh {mock}")
    script = script.replace("/etc/ringway/drives", str(drives))
    assert subprocess.run(["sh", "-c", script], timeout=DEADLINE, check=False).returncode == status
    assert log.read_text().splitlines() == calls
