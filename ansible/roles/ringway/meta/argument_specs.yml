---
argument_specs:
  main:
    short_description: Install and run Ringway, and give each host its declared disks
    options: &options
      ringway_deb:
        type: path
        description: The package that C(make deb) built, on the controller. Without it, apt's sources must have one.
      ringway_package:
        type: str
        default: ringway
        description: What to ask apt for, such as C(ringway=VERSION), if there is no I(ringway_deb).
      ringway_allow_downgrade:
        type: bool
        default: false
        description: Install an older version too, to roll back.
      ringway_daemon_options:
        type: list
        elements: str
        description: More flags for ringwayd, such as C(--cpumask=[2-3]). A change needs a restart.
      ringway_restart:
        type: str
        choices: [safe, force, never]
        default: safe
        description:
          - What to do when the daemon is older than its package or its flags.
          - C(safe) restarts it if all connected VMs would ride through, and fails otherwise.
          - C(force) restarts it in any case. C(never) only warns.
      ringway_restart_wait:
        type: int
        default: 60
        description: How many seconds disks and VMs may take to come back.
      ringway_hugepages:
        type: dict
        description: How many pages of each size, C(2M) or C(1G), to reserve for guests, now and at each boot.
      ringway_drives:
        type: list
        elements: str
        description: The PCI addresses of the NVMe drives to bind to vfio-pci, now and at each boot.
      ringway_ceph_files:
        type: dict
        default: {}
        description: Names of files in /etc/ceph, with their contents. Only root and the daemon can read them.
      ringway_keys:
        type: dict
        default: {}
        no_log: true
        description: Names of files in /etc/ringway/keys, with their passphrases. Only the daemon can read them.
      ringway_vm_users:
        type: list
        elements: str
        default: []
        description: System users to make for VMs to run as, each to be the C(owner) of one VM's disks.
      ringway_storage:
        type: dict
        description: The host's bdevs, volumes, limits and disks, as in a file for C(ringway apply).
      ringway_prune:
        type: bool
        default: false
        description: Remove what I(ringway_storage) does not declare.
      ringway_destroy_data:
        type: bool
        default: false
        description: Allow deleting volumes, stores and the contents of RAM disks.
      ringway_unplug:
        type: bool
        default: false
        description: Allow taking LUNs from connected VMs.
      ringway_overwrite:
        type: list
        elements: str
        default: []
        description: Stores that may be made over what their bdevs hold.
      ringway_repoint:
        type: list
        elements: str
        default: []
        description: Disks that may be given other data than they have.
      ringway_exporter:
        type: bool
        description: Whether the exporter for Prometheus runs.
      ringway_exporter_options:
        type: list
        elements: str
        description: Its options, such as C(--listen=0.0.0.0:9742). They count only with I(ringway_exporter).
      ringway_monitor_users:
        type: list
        elements: str
        default: []
        description: Existing users who may watch the daemon through its read-only socket.
  upgrade:
    short_description: Upgrade Ringway, and fail unless all disks come back
    options: *options
