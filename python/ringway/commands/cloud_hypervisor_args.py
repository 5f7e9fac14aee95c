"""`ringway cloud-hypervisor-args`: Cloud Hypervisor's arguments for controllers."""

import click

from ringway.commands import _vm
from ringway.commands._output import print_json
from ringway.vm.device import MAX_BLK_QUEUES, find_devices
from ringway.vm.microvms import cloud_hypervisor_arguments, cloud_hypervisor_config


@click.command("cloud-hypervisor-args")
@_vm.controllers_argument
@_vm.memory_options
@_vm.no_memory_option
@click.option(
    "--queues",
    type=click.IntRange(1, MAX_BLK_QUEUES),
    metavar="N",
    help="Queues of each disk, up to the guest's vCPUs.  [default: 1]",
)
@_vm.queue_size_option
@_vm.form_options
@click.option("--api", is_flag=True, help="Print those parts of the body of vm.create instead.")
@click.pass_context
def cloud_hypervisor_args(
    ctx: click.Context,
    controllers: tuple[str, ...],
    memory: int,
    hugepages: bool,
    no_memory: bool,
    queues: int | None,
    queue_size: int | None,
    lines: bool,
    as_json: bool,
    api: bool,
) -> None:
    """Print Cloud Hypervisor's arguments for disks and shared memory, quoted for a shell.

    \b
    args=$(ringway cloud-hypervisor-args vm1 --memory 4G) &&
        eval "cloud-hypervisor --kernel vmlinux --cmdline root=/dev/vda1 $args"
    """
    if no_memory:
        _vm.refuse_options(ctx, ["memory", "hugepages"], "has no effect with --no-memory")
    if api:
        _vm.refuse_options(ctx, ["lines", "as_json"], "has no effect with --api")
    devices = find_devices(ctx.obj, controllers, queues=queues, queue_size=queue_size)
    config = cloud_hypervisor_config(devices, None if no_memory else memory, hugepages)
    if api:
        print_json(config)
    else:
        _vm.print_words(cloud_hypervisor_arguments(config), lines, as_json)
