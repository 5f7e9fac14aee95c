"""Reserves hugepages."""

import os
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.ringway.fleet.plugins.module_utils.host import ManagedFile

DOCUMENTATION = """
module: hugepages
short_description: Reserve hugepages for guests, now and at each boot
author: Ringway maintainers
options:
  pages:
    description: The number of pages of each size, C(2M) or C(1G). Other sizes are not touched.
    type: dict
    required: true
"""

EXAMPLES = """
- name: Reserve 8 GiB
  ringway.fleet.hugepages:
    pages: {2M: 4096}
"""

SIZES_KIB = {"2M": 2048, "1G": 1048576}
# The host must still be able to boot.
SPARE_KIB = 512 * 1024


def counter(size: str) -> Path:
    return Path(f"/sys/kernel/mm/hugepages/hugepages-{SIZES_KIB[size]}kB/nr_hugepages")


def reserved(size: str) -> int:
    """Pages that were given up while in use stay on as a surplus."""
    surplus = counter(size).with_name("surplus_hugepages")
    return int(counter(size).read_text()) - int(surplus.read_text())


def read_wanted(module: AnsibleModule) -> dict[str, int]:
    for size, count in module.params["pages"].items():
        if size not in SIZES_KIB or not str(count).isdecimal():
            module.fail_json(
                msg=f"'{size}: {count}' is not a size (2M or 1G) with a number of pages"
            )
        if not counter(size).exists():
            module.fail_json(msg=f"this host has no hugepages of {size}")
    wanted = {size: int(count) for size, count in sorted(module.params["pages"].items())}
    memory_kib = int(Path("/proc/meminfo").read_text().split()[1])
    if sum(SIZES_KIB[size] * count for size, count in wanted.items()) > memory_kib - SPARE_KIB:
        module.fail_json(
            msg=f"these hugepages would leave less than {SPARE_KIB >> 10} MiB "
            f"of the host's {memory_kib >> 10} MiB; reserve fewer"
        )
    return wanted


def listing(pages: dict[str, int]) -> str:
    return "".join(f"{size}: {count}\n" for size, count in pages.items())


def main() -> None:
    module = AnsibleModule({"pages": {"type": "dict", "required": True}}, supports_check_mode=True)
    wanted = read_wanted(module)
    found = {size: reserved(size) for size in wanted}
    file = ManagedFile(
        "/etc/tmpfiles.d/ringway-hugepages.conf",
        [f"w! {counter(size)} - - - - {count}" for size, count in wanted.items()],
    )
    if stuck := [s for s in wanted if found[s] != wanted[s] and not os.access(counter(s), os.W_OK)]:
        module.fail_json(
            msg=f"{counter(stuck[0])} cannot be written, as in a container; "
            "reserve the pages on its host, and leave ringway_hugepages out"
        )
    file.write(module)
    for size, count in wanted.items():
        if found[size] != count and not module.check_mode:
            counter(size).write_text(str(count))
            if reserved(size) < count:
                module.fail_json(
                    changed=True,
                    msg=f"only {reserved(size)} of {count} pages of {size} could be had, since "
                    "memory is in use or in pieces; a reboot reserves them all",
                )
    diff = [file.diff(), {"before": listing(found), "after": listing(wanted)}]
    module.exit_json(changed=file.changed or found != wanted, diff=diff)


if __name__ == "__main__":
    main()
