"""Finding QEMU, and telling what it can do."""

import subprocess

import pytest

from ringway.qemu import Qemu, QemuError, find_qemu, parse_version


def fake_qemu(folder, script):
    program = folder / "qemu-kvm"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return str(program)


def test_installed_qemu_knows_the_option_chosen_for_it():
    qemu = find_qemu()
    command = [qemu.program, "-chardev", "socket,help"]
    options = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    assert f" {qemu.reconnect_option.partition('=')[0]}=<" in options


@pytest.mark.parametrize(
    ("version", "option", "scsi"),
    [
        ("8.1.5", "reconnect=1", False),
        ("8.2", "reconnect=1", True),
        ("9.1.3", "reconnect=1", True),
        ("9.2.0", "reconnect-ms=1000", True),
        ("10.0.2", "reconnect-ms=1000", True),
    ],
)
def test_what_a_version_can_do(version, option, scsi):
    qemu = Qemu(parse_version(version))
    assert (qemu.reconnect_option, qemu.reconnects_scsi) == (option, scsi)


def test_qemu_under_its_other_name(tmp_path, monkeypatch):
    program = fake_qemu(tmp_path, "echo 'QEMU emulator version 9.1.0 (qemu-kvm-9.1.0-15.el9)'")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_qemu() == Qemu((9, 1, 0), program)


def test_errors_name_their_cause(tmp_path):
    with pytest.raises(QemuError, match="absent was not found"):
        find_qemu(str(tmp_path / "absent"))
    with pytest.raises(QemuError, match="it says no libglib"):
        find_qemu(fake_qemu(tmp_path, "echo no libglib >&2; exit 127"))
    with pytest.raises(QemuError, match=r"like 8\.2"):
        parse_version("eight")
