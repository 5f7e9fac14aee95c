"""Runs ringway-exporter.service."""

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.ringway.fleet.plugins.module_utils.host import (
    daemon_pid,
    find_program,
    must_run,
    ringway,
)
from ansible_collections.ringway.fleet.plugins.module_utils.service import (
    flags_file,
    has_systemd,
    running_flags,
    unit_state,
)

DOCUMENTATION = """
module: exporter
short_description: Run or stop the exporter for Prometheus
description:
  - It is restarted when it has other options than these. No VM notices that.
author: Ringway maintainers
options:
  enabled:
    description: Whether it runs, now and after each boot.
    type: bool
    required: true
  options:
    description: Options for C(ringway exporter). Without this, they stay as they are.
    type: list
    elements: str
"""

EXAMPLES = """
- name: Serve the metrics to the network
  ringway.fleet.exporter:
    enabled: true
    options: ["--listen=0.0.0.0:9742"]
"""

UNIT = "ringway-exporter.service"
VARIABLE = "RINGWAY_EXPORTER_OPTIONS"
SPEC = {
    "enabled": {"type": "bool", "required": True},
    "options": {"type": "list", "elements": "str"},
}


def main() -> None:
    module = AnsibleModule(SPEC, supports_check_mode=True)
    is_wanted, options, changed, diff = (
        module.params["enabled"],
        module.params["options"],
        False,
        [],
    )
    if options is not None:
        file = flags_file(module, VARIABLE, options)
        if file.changed and find_program("ringway") and daemon_pid() is not None:
            must_run(module, *ringway("exporter", *options, "--once"))
        file.write(module)
        changed, diff = file.changed, [file.diff()]
    if not has_systemd():
        if is_wanted:
            module.warn("systemd does not run here; have a supervisor run `ringway exporter`")
        module.exit_json(changed=changed, diff=diff)

    pid, is_enabled = unit_state(module, UNIT)
    commands = []
    if (bool(pid), is_enabled) != (is_wanted, is_wanted):
        commands.append(("enable" if is_wanted else "disable", "--now"))
    if is_wanted and pid and options not in (None, running_flags(pid, VARIABLE)):
        commands.append(("restart", "--"))
    for command in [] if module.check_mode else commands:
        must_run(module, "systemctl", *command, UNIT)
    module.exit_json(changed=changed or bool(commands), diff=diff)


if __name__ == "__main__":
    main()
