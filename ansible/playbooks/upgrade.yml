---
- name: Upgrade Ringway, host by host
  hosts: "{{ ringway_hosts | default('ringway') }}"
  become: true
  gather_facts: false
  serial: 1
  any_errors_fatal: true
  tasks:
    - name: Upgrade
      ansible.builtin.import_role:
        name: ringway.fleet.ringway
        tasks_from: upgrade
