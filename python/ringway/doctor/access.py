"""Checks of who can reach the sockets: QEMU must reach the disks', and nothing more."""

import grp
import os
import pwd
import re
import stat
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from ringway.access import uid_of
from ringway.doctor.patient import Finding, Patient
from ringway.errors import RefusedError

TIMEOUT_SECONDS = 30
APPARMOR = "etc/apparmor.d/"
APPARMOR_PROFILE = f"{APPARMOR}abstractions/libvirt-qemu"
APPARMOR_FOLDER = f"{APPARMOR_PROFILE}.d"
APPARMOR_LOCAL = f"{APPARMOR}local/abstractions/libvirt-qemu"
APPARMOR_INCLUDE = r"(?m)^\s*#?include\s+(?:if\s+exists\s+)?<(\S+?)/?>"


def _can_connect(user: pwd.struct_passwd, sockets: list[Path]) -> list[bool] | None:
    """The kernel is asked as that user, so that ACLs count. None if this user may not do that."""
    if user.pw_uid == os.geteuid():
        return [os.access(path, os.W_OK) for path in sockets]
    try:
        answers = subprocess.run(
            ["/bin/sh", "-c", 'for path; do test -w "$path"; echo $?; done', "sh", *sockets],
            user=user.pw_uid,
            group=user.pw_gid,
            extra_groups=os.getgrouplist(user.pw_name, user.pw_gid),
            cwd="/",
            env={},
            capture_output=True,
            check=True,
            timeout=TIMEOUT_SECONDS,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return [answer == b"0" for answer in answers.split()]


def _how_to_reach(user: pwd.struct_passwd, socket: Path, is_owner: bool) -> str:
    status, groups = socket.stat(), os.getgrouplist(user.pw_name, user.pw_gid)
    is_member = status.st_mode & stat.S_IWGRP and status.st_gid in groups
    if is_owner or is_member or status.st_uid == user.pw_uid:
        return f"let {user.pw_name} through {socket.parent} and the folders above it"
    group = str(user.pw_gid)
    with suppress(KeyError):
        group = grp.getgrgid(user.pw_gid).gr_name
    return f"start the daemon with --socket-group {group}"


def _as_qemu(
    patient: Patient, user: pwd.struct_passwd, present: list[Path], is_owner: bool
) -> Iterator[Finding]:
    answers = _can_connect(user, [Path(patient.rpc_socket).absolute(), *present])
    if answers is None:
        yield Finding("note", f"only root can try the sockets as {user.pw_name}")
        return
    if answers[0] and not patient.only_watches and user.pw_uid not in (0, os.geteuid()):
        yield Finding(
            "warning",
            f"{user.pw_name} can use the RPC socket, so an escaped guest could take every disk",
            "run the daemon as another user, and keep QEMU's out of its --rpc-group",
        )
    closed = [path for path, answer in zip(present, answers[1:], strict=True) if not answer]
    if closed:
        text = f"{user.pw_name} cannot connect to {closed[0]}"
        more = f" and {len(closed) - 1} more" * (len(closed) > 1)
        yield Finding("failure", text + more, _how_to_reach(user, closed[0], is_owner))
    elif present:
        which = "that it owns" if is_owner else "that has no owner or group"
        yield Finding("ok", f"{user.pw_name} can connect to every disk {which}")


def _mode(path: Path) -> int | None:
    """0 if there is no such file, and None if this user cannot tell."""
    try:
        return path.stat().st_mode
    except PermissionError:
        return None
    except OSError:
        return 0


def _exposure(sockets: list[Path]) -> Iterator[Finding]:
    for path in sockets:
        if (mode := _mode(path)) is None:
            yield Finding("note", f"{path} is in a folder that is closed to this user")
        elif not stat.S_ISSOCK(mode):
            advice = "restart the daemon, unless it only has a /tmp or a root of its own"
            yield Finding("failure", f"{path} is gone, or is not a socket", advice)
        elif mode & stat.S_IWOTH:
            yield Finding("failure", f"any user can connect to {path}", f"chmod o-rw {path}")
    for folder in sorted({path.parent for path in sockets}):
        if (mode := _mode(folder) or 0) & stat.S_IWOTH:
            when = "while the daemon is away" if mode & stat.S_ISVTX else "at any time"
            yield Finding(
                "warning",
                f"any user can put a socket of their own in {folder}, {when}",
                "give the daemon folders of its own, with -S and -r",
            )


def _account(owner: str) -> pwd.struct_passwd | None:
    with suppress(KeyError, RefusedError):
        return pwd.getpwuid(uid_of(owner))
    return None


def sockets(patient: Patient) -> Iterator[Finding]:
    if not patient.host:
        return
    every = [Path(patient.rpc_socket).absolute(), *patient.sockets]
    yield from list(_exposure(every)) or [Finding("ok", "none is open to all users")]
    if patient.only_watches:
        yield Finding("note", "who may use the main RPC socket is checked only through that one")
    usual: list[Path] = []
    owned: dict[str, list[Path]] = {}
    for disk in patient.disks:
        if not disk["socket"] or disk["connect_to"]:
            continue
        if not stat.S_ISSOCK(_mode(path := Path(disk["socket"])) or 0):
            continue
        if disk["owner"]:
            owned.setdefault(disk["owner"], []).append(path)
        elif not disk["group"]:
            usual.append(path)
    if patient.qemu_user:
        yield from _as_qemu(patient, patient.qemu_user, usual, is_owner=False)
    else:
        yield Finding("note", "libvirt has no user here; name QEMU's with --qemu-user")
    for owner, paths in owned.items():
        if user := _account(owner):
            yield from _as_qemu(patient, user, paths, is_owner=True)
        else:
            yield Finding("note", f"the owner {owner} has no account here to try {paths[0]} with")


def _globs(pattern: str) -> Iterator[str]:
    """AppArmor's pattern with its {a,b} written out."""
    if choice := re.search(r"\{([^{}]*)\}", pattern):
        for word in choice[1].split(","):
            yield from _globs(pattern[: choice.start()] + word + pattern[choice.end() :])
    else:
        yield pattern


def _matches(pattern: str, path: Path) -> bool:
    """One star stays within a folder, and two do not."""
    same_depth = "**" in pattern or pattern.count("/") == str(path).count("/")
    return same_depth and fnmatchcase(str(path), pattern)


def apparmor(patient: Patient) -> Iterator[Finding]:
    if patient.read("sys/module/apparmor/parameters/enabled") != "Y":
        yield Finding("ok", "it is off")
        return
    if (profile := patient.read(APPARMOR_PROFILE)) is None:
        yield Finding("ok", "it is on, and libvirt has no profile for QEMU")
        return
    # Only a file that the profile includes counts. An upgrade may leave another behind.
    included = re.findall(APPARMOR_INCLUDE, profile)
    files = [APPARMOR_PROFILE]
    if APPARMOR_LOCAL.removeprefix(APPARMOR) in included:
        files.append(APPARMOR_LOCAL)
    advised = files[-1]
    if APPARMOR_FOLDER.removeprefix(APPARMOR) in included:
        files += [f"{APPARMOR_FOLDER}/{p.name}" for p in patient.root.glob(f"{APPARMOR_FOLDER}/*")]
        advised = f"{APPARMOR_FOLDER}/ringway"
    rules = "\n".join(patient.read(path) or "" for path in files)
    rule = r'(?m)^\s*(?:allow\s+)?"?(/[^"\s]*)"?\s+[a-z]*w[a-z]*\s*,'
    allowed = [g for p in re.findall(rule, rules.replace("@{run}", "/run")) for g in _globs(p)]
    closed = [path for path in patient.sockets if not any(_matches(p, path) for p in allowed)]
    if closed:
        yield Finding(
            "warning",
            f"libvirt's common profile for QEMU has no rule for {closed[0]}",
            f'if a VM is denied it, add `"{closed[0].parent}/*" rw,` to /{advised}',
        )
    else:
        yield Finding("ok", "libvirt's profile for QEMU allows every disk's socket")


def selinux(patient: Patient) -> Iterator[Finding]:
    mode = patient.read("sys/fs/selinux/enforce")
    if mode != "1":
        yield Finding("ok", "it is off" if mode is None else "it is permissive")
        return
    domain = (patient.read_own("attr/current") or "").rstrip("\0") or "its own domain"
    yield Finding(
        "warning",
        f"it is enforcing, and Ringway brings no policy; the daemon runs as {domain}",
        "QEMU needs write on the sockets and connectto on that domain; if a VM is denied, "
        "`ausearch -m avc -ts recent | audit2allow` shows the rules",
    )
