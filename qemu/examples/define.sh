#!/usr/bin/env bash
# Defines a libvirt domain that boots from the first controller, or brings it up to date.
# usage: define.sh DOMAIN CTRLR... [OPTION_OF_LIBVIRT_XML...]
set -euo pipefail

domain=${1:?usage: define.sh DOMAIN CTRLR... [OPTION_OF_LIBVIRT_XML...]}
shift

xml=$(ringway libvirt-xml --domain "$domain" "$@")
virsh define --validate /dev/stdin <<<"$xml"
