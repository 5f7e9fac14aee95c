"""The disk image of a Debian host with systemd, sshd and libvirt, but without Ringway.

It reaches no mirror. So it has what each .deb depends on, and a repository of the role's additions.
"""

import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

from ringway_vm import host
from ringway_vm.kernel import guest_kernel
from support.daemon import BUILD, ROOT

OPTIONAL_PACKAGES = "librbd1 nvme-cli"
MODULES = ("nvme", "nvme_tcp", "nvmet_tcp", "vfio_pci", "vfio_iommu_type1", "autofs4")
# They cost an emulated CPU seconds at each boot. libvirtd starts on demand.
MASKED = """apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer
    e2scrub_reap.service fstrim.timer getty.target serial-getty@.service systemd-logind.service
    systemd-journal-catalog-update.service ldconfig.service systemd-hwdb-update.service
    libvirt-guests.service logrotate.timer systemd-binfmt.service
    proc-sys-fs-binfmt_misc.automount sys-kernel-debug.mount sys-kernel-tracing.mount
    dev-mqueue.mount modprobe@configfs.service modprobe@dm_mod.service modprobe@efi_pstore.service
    modprobe@fuse.service modprobe@loop.service modprobe@drm.service systemd-modules-load.service
    systemd-remount-fs.service systemd-random-seed.service systemd-sysusers.service
    systemd-journal-flush.service systemd-update-utmp.service systemd-update-utmp-runlevel.service
    systemd-tmpfiles-clean.timer systemd-journald-audit.socket""".split()  # noqa: SIM905
FILES = {
    "etc/systemd/system/network.service": """[Service]
Type=oneshot
ExecStart=ip address add 10.0.2.15/24 dev eth0
ExecStart=ip link set eth0 up
[Install]
WantedBy=multi-user.target
""",
    "etc/ssh/sshd_config.d/fleet.conf": "UsePAM no\nMaxSessions 50\n",
    "etc/apt/sources.list": "deb [trusted=yes] file:/srv/packages ./\n",
    "etc/hosts": "127.0.0.1 localhost guest\n",
    "etc/hostname": "guest\n",
    "etc/default/libvirtd": 'LIBVIRTD_ARGS=""\n',
}


def image_for(*debs):
    """Returns a folder with `disk`, the ssh key `key` and `known_hosts`. It is made once."""
    depends = ", ".join(
        host.run("dpkg-deb", "--field", deb, "Depends").decode().strip() for deb in debs
    )
    packages = re.findall(
        r"^\w\S*", (ROOT / "scripts/packages/fleetroot").read_text(), re.MULTILINE
    )
    recipe = f"{Path(__file__).read_text()} {depends} {packages} {guest_kernel().modules.name}"
    folder = BUILD / "fleet" / hashlib.sha256(recipe.encode()).hexdigest()[:12]
    if not (folder / "known_hosts").exists():
        # mmdebstrap's mounts were in a namespace that has ended.
        shutil.rmtree(folder.parent, ignore_errors=True)
        folder.mkdir(parents=True)
        root = folder / "root"
        # A package's name is the first word of a dependency, or of its first alternative.
        bootstrap(root, packages + re.findall(r"(?:^|, )([^ ,:]+)", depends))
        add_modules(root)
        configure(root, folder / "key")
        host.run("mkfs.ext4", "-q", "-O", "^has_journal", "-d", root, folder / "disk", "2G")
        host_key = (root / "etc/ssh/ssh_host_ed25519_key.pub").read_text()
        shutil.rmtree(root)
        (folder / "known_hosts").write_text(f"* {host_key}")
    return folder


def bootstrap(root, packages):
    release = re.search(r"VERSION_CODENAME=(\w+)", Path("/etc/os-release").read_text())[1]
    # The release's own sources: the .deb was linked against this host's libraries.
    targets = ["indextargets", "--format", "$(REPO_URI) $(RELEASE) main", "Component: main"]
    listed = host.run("apt-get", *targets).decode().splitlines()
    sources = sorted({f"deb {line}" for line in listed if line.split()[1].startswith(release)})
    if mirror := os.environ.get("DEBIAN_MIRROR"):
        sources = [mirror]
    proxies = re.findall(
        r"^Acquire::https?::Proxy.*", host.run("apt-config", "dump").decode(), re.MULTILINE
    )
    repository = f"""mkdir -p "$1"/srv/packages/partial && cd "$1"/srv/packages &&
        APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get --yes --download-only \
            -o Dir::Cache::Archives="$PWD" install {OPTIONAL_PACKAGES} &&
        dpkg-scanpackages . >Packages"""
    command = ["unshare", "--mount", "mmdebstrap", "--mode=root", "--variant=apt"]
    command += [f"--include={','.join(packages)}", f"--customize-hook={repository}"]
    command += [f"--aptopt={line}" for line in proxies]
    command += ["--dpkgopt=force-unsafe-io", "--dpkgopt=path-exclude=/usr/share/locale/*"]
    subprocess.run([*command, release, root, *sources], check=True, timeout=1800)


def add_modules(root):
    kernel = guest_kernel()
    version = kernel.modules.name
    options = ["--config=/dev/null", f"--dirname={kernel.root}", f"--set-version={version}"]
    listing = host.run("modprobe", *options, "--all", "--show-depends", *MODULES).decode()
    target = root / "usr/lib/modules" / version
    target.mkdir(parents=True)
    for path in {
        *re.findall(r"^insmod (\S+)", listing, re.MULTILINE),
        *kernel.modules.glob("modules.*"),
    }:
        shutil.copy(path, target)
    host.run("depmod", "--basedir", root, version)


def configure(root, key):
    for name, text in FILES.items():
        (root / name).write_text(text)
    host.run("chroot", root, "systemctl", "enable", "network.service")
    host.run("chroot", root, "systemctl", "mask", *MASKED)
    (root / "etc/systemd/system/multi-user.target.wants/libvirtd.service").unlink()
    host.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    (root / "root/.ssh").mkdir(exist_ok=True)
    shutil.copy(f"{key}.pub", root / "root/.ssh/authorized_keys")
