---
- name: List the groups
  ansible.builtin.getent:
    database: group

# The user module would make an account for a mistyped name.
- name: Add each user to the group ringway-monitor
  ansible.builtin.command:
    argv: [usermod, --append, --groups, ringway-monitor, --, "{{ item }}"]
  changed_when: true
  loop: "{{ ringway__new_watchers }}"
  when: not ansible_check_mode

- name: Say who would be added
  ansible.builtin.debug:
    msg: Would add {{ ringway__new_watchers | join(', ') }} to ringway-monitor.
  changed_when: true
  when: ansible_check_mode and ringway__new_watchers | length > 0
