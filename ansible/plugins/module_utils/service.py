"""Starts and restarts the daemon: through systemd, or directly where that does not run."""

import grp
import json
import os
import re
import resource
import select
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.ringway.fleet.plugins.module_utils.host import (
    USER,
    ManagedFile,
    daemon_pid,
    must_run,
    ringway,
    run,
)

UNIT = "ringway.service"
VARIABLE = "RINGWAYD_OPTIONS"
DEFAULTS = Path("/etc/default/ringway")

UNIT_FOLDERS = ("/usr/local/lib/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system")
LOG = Path("/var/log/ringway.log")
# Outside /run/ringway, which the daemon can write to.
RECORD = Path("/run/ringway-ansible.json")
READY = Path("/run/ringway/ringwayd.pid")
START_SECONDS = 600
STOP_SECONDS = 90


def has_systemd() -> bool:
    """As sd_booted(3) tells it."""
    return Path("/run/systemd/system").is_dir()


def unit_state(module: AnsibleModule, unit: str) -> tuple[int | None, bool]:
    """Its process, and whether it is enabled."""
    shown = must_run(module, "systemctl", "show", "--property=MainPID,UnitFileState", unit)
    values = dict(line.split("=", 1) for line in shown.splitlines())
    return int(values["MainPID"]) or None, values["UnitFileState"] == "enabled"


def running_flags(pid: int | None, variable: str) -> list[str]:
    environment = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    return dict(entry.partition("=")[::2] for entry in environment).get(variable, "").split()


def flags_file(module: AnsibleModule, variable: str, flags: list[str]) -> ManagedFile:
    """The services' common file, with this variable set. Its other lines stay."""
    if odd := [word for word in flags if re.search(r"""[\s"'\\$`]""", word)]:
        module.fail_json(msg=f"{odd[0]!r} has a space, a quote or a $; give one word in each entry")
    line = f'{variable}="{" ".join(flags)}"'
    file = ManagedFile(str(DEFAULTS), [line], is_shared=True)
    replaced, count = re.subn(rf"(?m)^[ \t]*{variable}=(?:.*\\\n)*.*", line, file.before)
    if count:
        file.after = replaced
    return file


def _unit_setting(module: AnsibleModule, key: str) -> list[str]:
    """The words of a setting in the installed unit."""
    units = (Path(folder, UNIT) for folder in UNIT_FOLDERS)
    if not (unit := next(filter(Path.exists, units), None)):
        module.fail_json(msg=f"the package is not installed: there is no {UNIT}")
    return " ".join(re.findall(rf"(?m)^{key}=(.*)", unit.read_text().replace("\\\n", " "))).split()


def launch(module: AnsibleModule, command: list[str], **options: Any) -> subprocess.Popen[str]:
    """Run the daemon as the user, and with the groups, that the service has."""
    groups = [grp.getgrnam(name).gr_gid for name in _unit_setting(module, "SupplementaryGroups")]
    groups += os.getgrouplist(USER, grp.getgrnam(USER).gr_gid)
    return subprocess.Popen(
        command, user=USER, group=USER, extra_groups=groups, umask=0o077, text=True, **options
    )


def becomes_ready(daemon: subprocess.Popen[str], pid_file: Path, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while daemon.poll() is None and not pid_file.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    return pid_file.exists()


class Service:
    """ringway.service. `options` are the flags that it is to have, or None for any."""

    def __init__(self, module: AnsibleModule, options: list[str] | None) -> None:
        self.module, self.options = module, options
        #: The pid is None if no daemon runs.
        self.pid, self.is_enabled = self._look()

    def _look(self) -> tuple[int | None, bool]:
        return unit_state(self.module, UNIT)

    def start(self) -> None:
        must_run(self.module, "systemctl", "enable", "--now", UNIT)

    def is_outdated(self) -> bool:
        """Whether the running daemon is not the installed one, or has other flags."""
        if str(Path(f"/proc/{self.pid}/exe").readlink()).endswith(" (deleted)"):
            return True
        return self.options not in (None, running_flags(self.pid, VARIABLE))

    def is_ours(self) -> bool:
        """Whether the running daemon can be restarted from here."""
        return True

    def restart(self) -> None:
        """Fails, with nothing done, if a VM would be harmed. Waits until all is back."""
        self._ringway_restart(dry_run=self.module.check_mode)

    def _ringway_restart(self, dry_run: bool) -> dict[str, Any]:
        params = self.module.params
        flags = ["--dry-run"] * dry_run + ["--force"] * (params["restart"] == "force")
        command = ringway("restart", "--json", f"--wait={params['wait']}", *flags)
        status, out, err = run(self.module, *command)
        if status:
            self.module.fail_json(msg=err, changed=bool(out) and json.loads(out)["restarted"])
        for line in err.splitlines():
            self.module.warn(line.removeprefix("Warning: "))
        return dict(json.loads(out))


class BareService(Service):
    """The unit's command, run in the background with no service manager.

    A container's root may not look into another user's process, so what was started is recorded.
    """

    def _look(self) -> tuple[int | None, bool]:
        return daemon_pid(), True

    def _command(self) -> list[str]:
        fixed = [word for word in _unit_setting(self.module, "ExecStart") if word != f"${VARIABLE}"]
        options = self.options
        if options is None:
            text = DEFAULTS.read_text() if DEFAULTS.exists() else ""
            values = re.findall(rf"(?m)^\s*{VARIABLE}=(.*)", text)
            options = " ".join(shlex.split(values[-1])).split() if values else []
        return [*fixed, *options, "--pidfile", str(READY)]

    def _record(self) -> dict[str, Any]:
        command = self._command()
        program = Path(command[0]).stat()
        return {"pid": self.pid, "command": command, "program": [program.st_ino, program.st_ctime]}

    def _recorded(self) -> dict[str, Any] | None:
        record = json.loads(RECORD.read_text()) if RECORD.exists() else None
        return record if record and record["pid"] == self.pid else None

    def start(self) -> None:
        for folder, mode in (
            ("/run/ringway", 0o755),
            ("/run/ringway/disks", 0o755),
            ("/var/lib/ringway", 0o750),
            ("/var/lib/ringway/images", 0o750),
        ):
            if not Path(folder).exists():
                Path(folder).mkdir()
                Path(folder).chmod(mode)
                shutil.chown(folder, USER, USER)
        for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
        READY.unlink(missing_ok=True)
        LOG.touch(0o640)
        with LOG.open("ab") as log:
            start = log.tell()
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            daemon = launch(
                self.module, self._command(), cwd="/", env={}, start_new_session=True, **streams
            )
        self.pid = daemon.pid
        RECORD.write_text(json.dumps(self._record()))
        if not becomes_ready(daemon, READY, START_SECONDS):
            said = LOG.read_bytes()[start:][-2000:].decode(errors="replace").strip()
            self.module.fail_json(msg=f"ringwayd did not start: {said}", changed=True)
        self.module.warn(
            f"systemd does not run here, so nothing starts the daemon again after a crash or a "
            f"reboot, but another run of this role. Its log is {LOG}"
        )

    def is_outdated(self) -> bool:
        return self._recorded() != self._record()

    def is_ours(self) -> bool:
        return bool(self._recorded())

    def restart(self) -> None:
        sessions = self._ringway_restart(dry_run=True)["sessions"]
        if self.module.check_mode:
            return
        served = self._served()
        self._stop()
        self.start()
        # Those that were bound to be harmed have been reported.
        served -= {(each["ctrlr"], each["pid"]) for each in sessions if each["obstacle"]}
        deadline = time.monotonic() + self.module.params["wait"]
        while absent := served - self._served():
            if time.monotonic() > deadline:
                names = ", ".join(sorted({name for name, _ in absent}))
                problem = f"after the restart, these disks or their VMs are not back: {names}"
                self.module.fail_json(msg=f"{problem}. See {LOG}", changed=True)
            time.sleep(0.5)

    def _served(self) -> set[tuple[str, int | None]]:
        """Each disk with None, and with the process of each of its VMs."""
        disks = json.loads(must_run(self.module, *ringway("rpc", "vhost_get_controllers")))
        return {
            (disk["ctrlr"], pid)
            for disk in disks
            for pid in (None, *(session.get("pid") for session in disk["sessions"]))
        }

    def _stop(self) -> None:
        # A container's first process may never reap it, so its id can outlast it.
        process = os.pidfd_open(self.pid or 0)
        signal.pidfd_send_signal(process, signal.SIGTERM)
        if not select.select([process], [], [], STOP_SECONDS)[0]:
            problem = f"the daemon has not stopped within {STOP_SECONDS} s; see {LOG}"
            self.module.fail_json(msg=problem, changed=True)


def service(module: AnsibleModule, options: list[str] | None) -> Service:
    return (Service if has_systemd() else BareService)(module, options)
