"""Runs the daemon."""

import json
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.ringway.fleet.plugins.module_utils.host import (
    USER,
    find_program,
    must_run,
    ringway,
)
from ansible_collections.ringway.fleet.plugins.module_utils.service import (
    VARIABLE,
    becomes_ready,
    flags_file,
    launch,
    service,
)

DOCUMENTATION = """
module: daemon
short_description: Run ringway.service, and restart it when that is due and safe
description:
  - A restart is due when the running daemon is not the installed one, or has other flags.
    That is read from the process, so a restart that was refused is tried again by the next run.
  - Where systemd does not run, as in a container, the unit's command is run in the background.
author: Ringway maintainers
options:
  options:
    description: More flags for ringwayd. Without this, /etc/default/ringway is not touched.
    type: list
    elements: str
  restart:
    description:
      - C(safe) fails if a connected VM would not ride through, C(force) restarts in any case,
        and C(never) only warns.
    type: str
    choices: [safe, force, never]
    default: safe
  wait:
    description: How many seconds disks and VMs may take to come back.
    type: int
    default: 60
  require_disks:
    description: Fail if anything in the saved state is missing, even with no restart.
    type: bool
    default: false
  package_changed:
    description: Tells check mode that a real run would have installed another package by now.
    type: bool
    default: false
"""

EXAMPLES = """
- name: Run two reactors
  ringway.fleet.daemon:
    options: ["--cpumask=[2-3]"]
"""

FIXED_FLAGS = re.compile(r"-[rS]|--(rpc-s|monitor-s|socket-d|st)")
TRIAL_SECONDS = 60
SPEC = {
    "options": {"type": "list", "elements": "str"},
    "restart": {"choices": ["safe", "force", "never"], "default": "safe"},
    "wait": {"type": "int", "default": 60},
    "require_disks": {"type": "bool", "default": False},
    "package_changed": {"type": "bool", "default": False},
}


def check_options(module: AnsibleModule, options: list[str]) -> None:
    """A daemon that refused its flags would be found out only after the old one had stopped."""
    if fixed := [word for word in options if FIXED_FLAGS.match(word)]:
        module.fail_json(msg=f"{fixed[0]} cannot be given: the service's paths are fixed")
    if not (program := find_program("ringwayd")):
        return
    # A trial, with no disks: only the daemon knows whether it can have these CPUs and groups.
    with tempfile.TemporaryDirectory() as folder:
        shutil.chown(folder, USER)
        ready = Path(folder, "pid")
        command = [program, *options, "--wait-for-rpc", "-r", f"{folder}/rpc", "-f", str(ready)]
        with launch(module, command, cwd=folder, stderr=subprocess.PIPE) as trial:
            started = becomes_ready(trial, ready, TRIAL_SECONDS)
            trial.kill()
            complaint = trial.communicate()[1].strip()
    if not started:
        module.fail_json(msg=f"ringwayd does not start with these flags: {complaint}")


def require_disks(module: AnsibleModule) -> None:
    deadline = time.monotonic() + module.params["wait"]
    while missing := json.loads(must_run(module, *ringway("rpc", "state_get_missing"))):
        if time.monotonic() > deadline:
            module.fail_json(msg="disks are missing: " + "; ".join(c["error"] for c in missing))
        time.sleep(1)


def main() -> None:
    module = AnsibleModule(SPEC, supports_check_mode=True)
    options, changed, diff = module.params["options"], False, []
    if options is not None:
        file = flags_file(module, VARIABLE, options)
        if file.changed:
            check_options(module, options)
        file.write(module)
        changed, diff = file.changed, [file.diff()]

    daemon = service(module, options)
    running, restarted = daemon.pid is not None, False
    if not running or not daemon.is_enabled:
        changed = True
        if not module.check_mode:
            daemon.start()
    foreseen = module.check_mode and module.params["package_changed"]
    if running and not daemon.is_ours():
        module.warn("the daemon was started by other means, so no package or flag restarts it")
    elif running and (foreseen or daemon.is_outdated()):
        if module.params["restart"] == "never":
            module.warn("the daemon is older than its package or its flags, and needs a restart")
        else:
            daemon.restart()
            changed = restarted = True
    if module.params["require_disks"] and (running or not module.check_mode):
        require_disks(module)
    module.exit_json(changed=changed, restarted=restarted, diff=diff)


if __name__ == "__main__":
    main()
