---
- name: Define the VMs that run on Ringway's disks
  hosts: "{{ ringway_hosts | default('ringway') }}"
  become: true
  gather_facts: false
  tasks:
    - name: Let libvirt's AppArmor profiles reach the disks' sockets
      ansible.builtin.lineinfile:
        path: /etc/apparmor.d/local/abstractions/libvirt-qemu
        line: /run/ringway/disks/* rw,
      register: ringway__apparmor
      # 257 says that there is no such file, as on a host without these profiles.
      failed_when: ringway__apparmor is failed and ringway__apparmor.rc | default(0) != 257
      when: ringway_vms | default([]) | length > 0 and ringway_apparmor | default(true) | bool

    - name: Define each VM
      ringway.fleet.domain:
        vm: "{{ item }}"
      loop: "{{ ringway_vms | default([]) }}"
      loop_control:
        label: "{{ item.name }}"
