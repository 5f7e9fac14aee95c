"""Binds NVMe drives to vfio-pci."""

import json
import re
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.ringway.fleet.plugins.module_utils.host import (
    USER,
    ManagedFile,
    find_program,
    must_run,
)

DOCUMENTATION = """
module: drives
short_description: Bind NVMe drives to vfio-pci for Ringway, now and at each boot
description:
  - A drive that the host uses is refused. No data is touched.
  - A drive that leaves the list stays bound until the next boot, or C(ringway nvme unbind).
author: Ringway maintainers
options:
  addresses:
    description: The PCI addresses, as C(ringway nvme list) shows them.
    type: list
    elements: str
    required: true
"""

EXAMPLES = """
- name: Bind a drive
  ringway.fleet.drives:
    addresses: ["0000:01:00.0"]
"""

DEVICES = Path("/sys/bus/pci/devices")


def normalised(module: AnsibleModule, address: str) -> str:
    found = re.fullmatch(r"([0-9a-f]{4,8}:)?([0-9a-f]{2}:[01][0-9a-f]\.[0-7])", address.lower())
    if not found:
        # YAML 1.1 reads 0000:01:00.0 as the number 60.0.
        module.fail_json(msg=f"'{address}' is not a PCI address; write \"0000:01:00.0\", in quotes")
    return (found[1] or "0000:") + found[2]


def is_bound(address: str) -> bool:
    device = DEVICES / address
    group = Path("/dev/vfio", (device / "iommu_group").resolve().name)
    driver = (device / "driver").resolve().name
    return driver == "vfio-pci" and group.exists() and group.owner() == USER


def foresee(module: AnsibleModule, addresses: list[str]) -> None:
    for address in addresses:
        if not (DEVICES / address).exists():
            module.fail_json(msg=f"there is no PCI device {address}")
    if not find_program("ringway"):
        return
    for drive in json.loads(must_run(module, "ringway", "nvme", "list", "--json")):
        # Only warnings: a drive in the way may be on the list too.
        for obstacle in drive["obstacles"] if drive["address"] in addresses else ():
            module.warn(f"{drive['address']} cannot be bound by itself: {obstacle}")


def main() -> None:
    spec = {"addresses": {"type": "list", "elements": "str", "required": True}}
    module = AnsibleModule(spec, supports_check_mode=True)
    addresses = sorted({normalised(module, address) for address in module.params["addresses"]})
    unbound = [address for address in addresses if not is_bound(address)]
    if unbound and module.check_mode:
        foresee(module, unbound)
    elif unbound:
        must_run(module, "ringway", "nvme", "bind", "--user", USER, *unbound)
    # Only now: a drive that was refused must not be taken at the next boot either.
    file = ManagedFile("/etc/ringway/drives", addresses)
    file.write(module)
    module.exit_json(changed=file.changed or bool(unbound), bound=unbound, diff=file.diff())


if __name__ == "__main__":
    main()
