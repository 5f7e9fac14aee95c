#!/usr/bin/env bash
# Boots QEMU from a Ringway controller, blk or SCSI, with the guest's console on this terminal.
# usage: boot.sh CTRLR [QEMU_ARGUMENT...]
# MEMORY, CPUS and ACCEL (kvm or tcg) change the machine.
set -euo pipefail

controller=${1:?usage: boot.sh CTRLR [QEMU_ARGUMENT...]}
shift

# An argument a line, so that the shell makes nothing of any name.
lines=$(ringway qemu-args --lines --boot --memory "${MEMORY:-2G}" -- "$controller")
mapfile -t disks <<<"$lines"

exec qemu-system-x86_64 -machine q35 -accel "${ACCEL:-kvm}" -cpu max -smp "${CPUS:-2}" \
	-nodefaults -nographic -serial mon:stdio "${disks[@]}" "$@"
