---
- name: Deploy Ringway
  hosts: "{{ ringway_hosts | default('ringway') }}"
  become: true
  gather_facts: false
  roles:
    - ringway.fleet.ringway
