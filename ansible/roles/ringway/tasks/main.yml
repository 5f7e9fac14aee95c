---
- name: Install the packages
  ansible.builtin.import_tasks: packages.yml

- name: Reserve hugepages
  ringway.fleet.hugepages:
    pages: "{{ ringway_hugepages }}"
  when: ringway_hugepages is not none

- name: Bind drives to vfio-pci
  ringway.fleet.drives:
    addresses: "{{ ringway_drives }}"
  when: ringway_drives is not none

- name: Make the folder for Ceph's files
  ansible.builtin.file:
    path: /etc/ceph
    state: directory
    mode: "0755"
  when: ringway_ceph_files | length > 0

- name: Write Ceph's files
  ansible.builtin.copy:
    content: "{{ ringway_ceph_files[item] }}"
    dest: /etc/ceph/{{ item | basename }}
    owner: root
    group: ringway
    mode: "0640"
  loop: "{{ ringway_ceph_files | list }}"
  no_log: true
  diff: false

- name: Put the keys of encrypted storage in place
  ringway.fleet.keys:
    passphrases: "{{ ringway_keys }}"
  when: ringway_keys | length > 0

- name: Run the service
  ringway.fleet.daemon:
    options: "{{ omit if ringway_daemon_options is none else ringway_daemon_options }}"
    restart: "{{ ringway_restart }}"
    wait: "{{ ringway_restart_wait }}"
    package_changed: "{{ ringway__package_changed }}"

- name: Make the users that VMs run as
  ansible.builtin.include_tasks: vm_users.yml
  when: ringway_vm_users | length > 0

- name: Let users watch through the read-only socket
  ansible.builtin.include_tasks: monitor_users.yml
  when: ringway_monitor_users | length > 0

- name: Run or stop the exporter
  ringway.fleet.exporter:
    enabled: "{{ ringway_exporter }}"
    options: "{{ omit if ringway_exporter_options is none else ringway_exporter_options }}"
  when: ringway_exporter is not none

- name: Apply the declared storage
  ringway.fleet.apply:
    storage: "{{ ringway_storage }}"
    prune: "{{ ringway_prune }}"
    destroy_data: "{{ ringway_destroy_data }}"
    unplug: "{{ ringway_unplug }}"
    overwrite: "{{ ringway_overwrite }}"
    repoint: "{{ ringway_repoint }}"
    vm_users: "{{ ringway_vm_users }}"
  when: ringway_storage is not none
