"""`ringway qemu-args`: QEMU's arguments for controllers."""

import click

from ringway.commands import _vm
from ringway.vm.arguments import device_arguments, memory_arguments
from ringway.vm.device import find_devices


@click.command("qemu-args")
@_vm.controllers_argument
@_vm.memory_options
@_vm.no_memory_option
@_vm.queue_options
@click.option("--boot", is_flag=True, help="Boot from the first controller.")
@_vm.qemu_options
@_vm.form_options
@click.pass_context
def qemu_args(
    ctx: click.Context,
    controllers: tuple[str, ...],
    memory: int,
    hugepages: bool,
    no_memory: bool,
    queues: int | None,
    queue_size: int | None,
    boot: bool,
    program: str | None,
    qemu_version: str | None,
    lines: bool,
    as_json: bool,
) -> None:
    """Print QEMU's arguments for disks and shared memory, quoted for a shell.

    \b
    args=$(ringway qemu-args vm1 --memory 4G --boot) &&
        eval "qemu-system-x86_64 -machine q35,accel=kvm $args"
    """
    if no_memory:
        _vm.refuse_options(ctx, ["memory", "hugepages"], "has no effect with --no-memory")
    qemu = _vm.choose_qemu(program, qemu_version)
    devices = find_devices(ctx.obj, controllers, queues=queues, queue_size=queue_size)
    words = [] if no_memory else memory_arguments(memory, hugepages)
    for device in devices:
        index = 1 if boot and device is devices[0] else None
        words += device_arguments(device, qemu, boot_index=index)
    _vm.warn_of_scsi(devices, qemu)
    _vm.print_words(words, lines, as_json)
