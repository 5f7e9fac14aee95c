"""`ringway firecracker-config`: Firecracker's configuration for controllers."""

import os
from typing import Any

import click

from ringway.client import Client
from ringway.commands import _vm
from ringway.commands._output import print_json
from ringway.units import MIB
from ringway.vm.device import VmError, find_devices
from ringway.vm.microvms import check_devices, firecracker_drives

VCPUS_MAX = 32
HUGEPAGE_BYTES = 2 * MIB


def _block_size(client: Client, name: str) -> int:
    (controller,) = client.vhost_get_controllers(name)
    if not (bdev := controller["backend_specific"]["block"]["bdev"]):
        raise VmError(f"disk '{name}' has lost its bdev; see `ringway doctor`")
    return client.bdev_get_bdevs(bdev)[0]["block_size"]


@click.command("firecracker-config")
@_vm.controllers_argument
@click.option("--kernel", metavar="FILE", help="Print a whole file, which boots this kernel.")
@click.option("--boot-args", metavar="TEXT", help="The kernel's command line.")
@_vm.memory_options
@click.option(
    "--cpus",
    type=click.IntRange(1, VCPUS_MAX),
    default=1,
    show_default=True,
    help="The number of vCPUs.",
)
@click.option("--boot", is_flag=True, help="The first controller is the root device.")
@click.pass_context
def firecracker_config(
    ctx: click.Context,
    controllers: tuple[str, ...],
    kernel: str | None,
    boot_args: str | None,
    memory: int,
    hugepages: bool,
    cpus: int,
    boot: bool,
) -> None:
    """Print Firecracker's `drives` as JSON, or with --kernel all of its --config-file.

    \b
    ringway firecracker-config vm1 --boot --kernel vmlinux >vm1.json &&
        firecracker --no-api --config-file vm1.json
    """
    if kernel is None:
        _vm.refuse_options(ctx, ["boot_args", "memory", "hugepages", "cpus"], "needs --kernel")
    if hugepages and memory % HUGEPAGE_BYTES:
        raise click.UsageError("with --hugepages, --memory must be a multiple of 2M")
    devices = find_devices(ctx.obj, controllers)
    check_devices(devices, "Firecracker")
    sizes = [_block_size(ctx.obj, device.name) for device in devices]
    config: dict[str, Any] = {"drives": firecracker_drives(devices, sizes, boot)}
    if kernel is not None:
        config["boot-source"] = {"kernel_image_path": os.path.abspath(kernel)}
        config["boot-source"] |= {"boot_args": boot_args} if boot_args else {}
        config["machine-config"] = {"vcpu_count": cpus, "mem_size_mib": memory // MIB}
        config["machine-config"] |= {"huge_pages": "2M"} if hugepages else {}
    print_json(config)
