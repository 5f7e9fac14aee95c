---
galaxy_info:
  author: Ringway maintainers
  description: Installs and runs Ringway, and gives each host its declared disks
  license: none stated
  min_ansible_version: "2.15"
  platforms:
    - name: Debian
      versions:
        - bookworm
dependencies: []
