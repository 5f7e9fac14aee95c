---
# meta/argument_specs.yml describes these. What is null is left as the host has it.
ringway_deb: null
ringway_package: ringway
ringway_allow_downgrade: false
ringway_daemon_options: null
ringway_restart: safe
ringway_restart_wait: 60
ringway_hugepages: null
ringway_drives: null
ringway_ceph_files: {}
ringway_keys: {}
ringway_vm_users: []
ringway_storage: null
ringway_prune: false
ringway_destroy_data: false
ringway_unplug: false
ringway_overwrite: []
ringway_repoint: []
ringway_exporter: null
ringway_exporter_options: null
ringway_monitor_users: []
