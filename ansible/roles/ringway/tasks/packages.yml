---
# In check mode a new host may lack python3-apt and the package lists, so apt is not asked.
- name: List the installed packages
  ansible.builtin.command:
    argv:
      - dpkg-query
      - --show
      - --showformat=${db:Status-Status} ${Package}\n${db:Status-Status} ${Package}=${Version}\n
      - ringway
      - librbd1
      - nvme-cli
  register: ringway__installed
  check_mode: false
  changed_when: false
  failed_when: ringway__installed.rc not in [0, 1]
  when: ringway__wanted | length > 0

- name: Say which packages would be installed
  ansible.builtin.debug:
    msg: Would install {{ ringway__lacking | join(', ') }}.
  changed_when: true
  when: ansible_check_mode and ringway__lacking | length > 0

- name: Install packages from apt's sources
  ansible.builtin.apt:
    name: "{{ ringway__lacking }}"
    update_cache: true
    allow_downgrade: "{{ ringway_allow_downgrade }}"
  environment: "{{ ringway__apt_environment }}"
  register: ringway__named
  when: not ansible_check_mode and ringway__lacking | length > 0

- name: Take the newest version in apt's sources
  ansible.builtin.apt:
    name: "{{ ringway_package }}"
    state: latest
    only_upgrade: true
    update_cache: true
  environment: "{{ ringway__apt_environment }}"
  register: ringway__newest
  when: ringway__upgrading | default(false) and not ringway_deb and '=' not in ringway_package

- name: Copy the .deb
  ansible.builtin.copy:
    src: "{{ ringway_deb }}"
    dest: "{{ ringway__deb_copy }}"
    mode: "0644"
  diff: false
  register: ringway__copied
  when: ringway_deb is truthy

- name: Install the .deb
  ansible.builtin.apt:
    deb: "{{ ringway__deb_copy }}"
    update_cache: "{{ ringway__copied is changed }}"
    allow_downgrade: "{{ ringway_allow_downgrade }}"
  environment: "{{ ringway__apt_environment }}"
  register: ringway__from_deb
  when: ringway_deb is truthy and not (ansible_check_mode and ringway__copied is changed)
