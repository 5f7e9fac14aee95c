"""Applies a host's declared storage with `ringway apply`."""

import json
import pwd
from typing import Any

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.ringway.fleet.plugins.module_utils.host import (
    HEADER,
    DiscreetModule,
    ManagedFile,
    daemon_pid,
    find_program,
    ringway,
    run,
)

DOCUMENTATION = """
module: apply
short_description: Give a host its declared bdevs, volumes, limits and disks
description:
  - This runs C(ringway apply), and in check mode its dry run. Keys in I(storage) are not logged.
  - Bdevs of type C(nvmf) are also put in /etc/ringway/boot.yaml, to be connected at each boot.
  - In check mode on a host with no daemon yet, all of I(storage) is reported as new, unchecked.
author: Ringway maintainers
options:
  storage:
    description: What a file for C(ringway apply) holds.
    type: dict
    required: true
  prune:
    description: Remove what is not declared.
    type: bool
    default: false
  destroy_data:
    description: Allow deleting volumes, stores and the contents of RAM disks.
    type: bool
    default: false
  unplug:
    description: Allow taking LUNs from disks that a VM or a libvirt domain has.
    type: bool
    default: false
  overwrite:
    description: Stores that may be made over what their bdevs hold.
    type: list
    elements: str
    default: []
  repoint:
    description: Disks that may be given other data than they have.
    type: list
    elements: str
    default: []
  vm_users:
    description: Users that a real run has made by now. Check mode overlooks those that are absent.
    type: list
    elements: str
    default: []
"""

EXAMPLES = """
- name: Serve a file
  ringway.fleet.apply:
    storage:
      bdevs:
        - {name: vm1, type: uring, path: /var/lib/ringway/images/vm1.img, size: 20G}
      disks:
        - {name: vm1, bdev: vm1}

- name: Give a VM a clone of an image that is on the host
  ringway.fleet.apply:
    storage:
      stores:
        - {name: pool, bdev: ssd, on_full: wait}
      volumes:
        - {name: pool/data, size: 100G, block_size: 512}
        - {name: pool/debian, image: /srv/debian.qcow2, freeze: true}
        - {name: pool/vm2, clone_of: pool/debian, size: 20G}
      disks:
        - {name: vm2, bdev: pool/vm2}

- name: Give a VM a disk that reads from an image server until it is inflated
  ringway.fleet.apply:
    storage:
      bdevs:
        - {name: debian, type: nbd, uri: "nbd://images.example.com/debian", readonly: true}
      volumes:
        - {name: pool/vm3, from_bdev: debian, size: 20G}
      disks:
        - {name: vm3, bdev: pool/vm3}
"""

BOOT_FILE = "/etc/ringway/boot.yaml"
SWITCHES = ("prune", "destroy_data", "unplug")
LISTS = ("overwrite", "repoint")
SPEC = {
    "storage": {"type": "dict", "required": True},
    **{key: {"type": "list", "elements": "str", "default": []} for key in (*LISTS, "vm_users")},
    **{switch: {"type": "bool", "default": False} for switch in SWITCHES},
}


def outline(storage: dict[str, Any]) -> str:
    """Names only: which settings are secret is for the planner to know."""
    return "".join(
        f"{section}: {entry.get('name', entry.get('bdev'))}\n"
        for section, entries in storage.items()
        if isinstance(entries, list) and not section.startswith("x-")
        for entry in entries
        if isinstance(entry, dict)
    )


def without_owners(storage: dict[str, Any], users: set[str]) -> dict[str, Any]:
    """The document, with these users and their groups left out of its disks."""

    def cleared(disk: Any) -> Any:
        if not isinstance(disk, dict):
            return disk
        return {k: v for k, v in disk.items() if k not in ("owner", "group") or str(v) not in users}

    disks = storage.get("disks")
    return storage | {"disks": list(map(cleared, disks))} if isinstance(disks, list) else storage


def keep_connections(module: AnsibleModule, storage: dict[str, Any]) -> list[dict[str, str]]:
    """Has the fabrics connected at boot. Returns the difference, if that is a change."""
    bdevs = storage.get("bdevs") or []
    remote = [bdev for bdev in bdevs if bdev["type"].lower() == "nvmf"]
    file = ManagedFile(BOOT_FILE, json.dumps({"bdevs": remote}, indent=1).splitlines())
    is_ours = file.before.startswith(HEADER)
    if remote and file.before and not is_ours:
        module.warn(f"{BOOT_FILE} was written by other means; it must declare the nvmf bdevs")
    elif remote and file.changed:
        file.write(module)
        return [file.diff()]
    elif is_ours and not remote:
        if not module.check_mode:
            file.path.unlink()
        return [file.diff() | {"after": ""}]
    return []


def main() -> None:
    module = DiscreetModule(SPEC, supports_check_mode=True)  # type: ignore[no-untyped-call]
    storage = module.params["storage"]
    if module.check_mode and not (find_program("ringway") and daemon_pid() is not None):
        module.warn("the daemon does not run here yet, so the declared storage was not checked")
        after = outline(storage)
        module.exit_json(changed=bool(after), diff={"before": "", "after": after})

    absent = set(module.params["vm_users"]) - {user.pw_name for user in pwd.getpwall()}
    if module.check_mode and absent:
        module.warn(
            f"the plan leaves out users that are yet to be made: {', '.join(sorted(absent))}"
        )
        storage = without_owners(storage, absent)

    flags = [f"--{name.replace('_', '-')}" for name in SWITCHES if module.params[name]]
    flags += [f"--{key}={name}" for key in LISTS for name in module.params[key]]
    flags += ["--dry-run"] * module.check_mode
    document = json.dumps(storage, indent=1)
    status, out, err = run(module, *ringway("apply", "--json", *flags, "-"), data=document)
    if not out:
        module.fail_json(err or f"ringway apply exited with status {status}")
    outcome = json.loads(out)
    for line in (*outcome.pop("waiting"), *outcome.pop("notes")):
        module.warn(line)
    if left := outcome.get("snapshots_left"):
        outcome["msg"] = f"These snapshots are not declared, and stay: {', '.join(left)}"
    if error := outcome.pop("error"):
        module.fail_json(error, **outcome)
    if boot := keep_connections(module, storage):
        outcome |= {"changed": True, "diff": [outcome["diff"], *boot]}
    module.exit_json(**outcome)


if __name__ == "__main__":
    main()
