"""Gives the daemon's controllers to virtual machines, through QEMU's options or libvirt."""
