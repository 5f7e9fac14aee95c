"""Puts the passphrases of encrypted volumes and bdevs in place."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from ansible_collections.ringway.fleet.plugins.module_utils.host import USER, DiscreetModule

DOCUMENTATION = """
module: keys
short_description: Put the passphrases of encrypted volumes and bdevs in /etc/ringway/keys
description:
  - Only the daemon's user can read them. None appears in a log, a result or a diff.
  - A file is never replaced or removed, since data may depend on it.
author: Ringway maintainers
options:
  passphrases:
    description: Each file's name, with its content.
    type: dict
    required: true
"""

EXAMPLES = """
- name: Put a tenant's key in place
  ringway.fleet.keys:
    passphrases:
      acme: "{{ vault_acme_key }}"
"""

FOLDER = Path("/etc/ringway/keys")
MODE = 0o400


def write(path: Path, content: bytes) -> None:
    """It is durable before anything is encrypted with it."""
    with tempfile.NamedTemporaryFile(dir=FOLDER, prefix=".") as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, path)
    for folder in (FOLDER, *FOLDER.parents):
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def is_private(path: Path) -> bool:
    return path.exists() and path.stat().st_mode & 0o777 == MODE and path.owner() == USER


def main() -> None:
    spec = {"passphrases": {"type": "dict", "required": True, "no_log": True}}
    module = DiscreetModule(spec, supports_check_mode=True)  # type: ignore[no-untyped-call]
    wanted = {}
    for name, passphrase in module.params["passphrases"].items():
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", str(name)):
            module.fail_json("a key's name has only letters, digits, dots, dashes and underscores")
        if not isinstance(passphrase, str) or not passphrase:
            module.fail_json(f"the key '{name}' must be text, in quotes, and not empty")
        path = FOLDER / str(name)
        wanted[path] = passphrase.encode()
        if path.exists() and path.read_bytes() != wanted[path]:
            module.fail_json(
                f"{path} holds another passphrase, and data may depend on it; "
                "give the new one a new name, or delete that file"
            )
    due = [path for path in wanted if not is_private(path)]
    if due and not module.check_mode:
        FOLDER.parent.mkdir(0o755, exist_ok=True)
        FOLDER.mkdir(exist_ok=True)
        shutil.chown(FOLDER, "root", USER)
        FOLDER.chmod(0o750)
        for path in due:
            if not path.exists():
                write(path, wanted[path])
            path.chmod(MODE)
            shutil.chown(path, USER, USER)
    listing = "".join(f"{path}\n" for path in due)
    module.exit_json(changed=bool(due), diff={"before": "", "after": listing})


if __name__ == "__main__":
    main()
