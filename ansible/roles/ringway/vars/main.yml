---
ringway__deb_copy: /var/cache/ringway.deb
ringway__type_packages:
  rbd: librbd1
  nvmf: nvme-cli
ringway__types: >-
  {{ (ringway_storage or {}).get('bdevs') | default([], true)
     | selectattr('type', 'string') | map(attribute='type') | map('lower') | list }}
ringway__wanted: >-
  {{ ([] if ringway_deb else [ringway_package])
     + ringway__types | intersect(ringway__type_packages) | map('extract', ringway__type_packages) | list }}
ringway__present: "{{ ringway__installed.stdout | default('') | regex_findall('(?m)^installed (.+)$') }}"
ringway__lacking: "{{ ringway__wanted | difference(ringway__present) | sort }}"
# The role restarts the daemon itself, so that it can wait for the disks.
ringway__apt_environment:
  RINGWAY_RESTART: never
ringway__package_changed: >-
  {{ [ringway__named, ringway__newest, ringway__from_deb] | select('changed') | list | length > 0
     or (ansible_check_mode and (ringway__copied is changed or ringway_package in ringway__lacking)) }}
ringway__new_watchers: >-
  {{ ringway_monitor_users
     | difference(ansible_facts.getent_group.get('ringway-monitor', [''])[-1].split(',')) | sort }}
