---
namespace: ringway
name: fleet
version: 0.2.0
description: Deploys and upgrades Ringway, a vhost-user storage target, and defines its VMs
readme: README.md
authors:
  - Ringway maintainers
tags:
  - linux
  - storage
build_ignore:
  - ansible.mk
  - mypy.ini
  - "**/__pycache__"
