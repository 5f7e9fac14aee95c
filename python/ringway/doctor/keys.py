"""Whether what is unlocked now would be unlocked again after a restart."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterator

from ringway import encryption, inventory
from ringway.doctor.patient import Finding, Patient


def _trouble(key_file: str) -> str | None:
    try:
        mode = os.stat(key_file).st_mode
    except FileNotFoundError:
        return "is gone"
    except OSError:
        return None  # This user may not look.
    return "can be read by any user" if mode & stat.S_IROTH else None


def keys(patient: Patient) -> Iterator[Finding]:
    if not (host := patient.host):
        return
    served, users = inventory.disks_by_bdev(host), defaultdict(list)
    waiting = {item.bdev for item in host.items.values() if item.missing}
    for name, bdev in sorted(host.bdevs.items()):
        found = encryption.in_description(bdev)
        if found and name not in waiting and (name in served or "/" not in name):
            users[found["key_file"]].append(name)
    # A credential stays as it was loaded, and only systemd knows from where.
    troubles = {path: _trouble(path) for path in users if path.startswith("/")}
    for path, trouble in troubles.items():
        if trouble:
            first, *others = users[path]
            names = first + f" and {len(others)} more" * bool(others)
            yield Finding(
                "warning",
                f"the key file {path} {trouble}, so after a restart {names} would stay locked",
                "put it back, for the daemon's user alone, or name another with `ringway luks set`",
            )
    if users and not any(troubles.values()):
        yield Finding("ok", f"key files in use: {len(users)}")
