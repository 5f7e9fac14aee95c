---
- name: Install the new package
  ansible.builtin.import_tasks: packages.yml
  vars:
    ringway__upgrading: true

- name: Restart the daemon, and wait for its disks
  ringway.fleet.daemon:
    options: "{{ omit if ringway_daemon_options is none else ringway_daemon_options }}"
    restart: "{{ ringway_restart }}"
    wait: "{{ ringway_restart_wait }}"
    package_changed: "{{ ringway__package_changed }}"
    # Or a second run would go on past the host that stopped the first.
    require_disks: true
