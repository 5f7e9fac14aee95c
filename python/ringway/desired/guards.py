"""Keeps a plan from taking a disk from its VM, and from showing a VM other data."""

from ringway.desired import holders, places
from ringway.desired.host import Host
from ringway.desired.model import Item, Items, Key, Options, disk_of, is_unseen_volume
from ringway.vm.census import Mention


def _harmed_domain(found: Item, host: Host, wanted: Items, options: Options) -> Mention | None:
    """One that is shut off does not notice a disk that comes back on the same socket."""
    disk, new = host.items[disk_of(found)], wanted.get(found.key)
    comes_back = new and all(
        new.settings.get(key) == found.settings.get(key) for key in ("type", "connect_to", "socket")
    )
    if comes_back and found.missing and disk.name not in options.repoint:
        return None
    domains = holders.domains(disk, host.census)
    return next((each for each in domains if each.state != "defined" or not comes_back), None)


def unplugging(found: Item, host: Host, wanted: Items, options: Options) -> str | None:
    """Who would miss a disk or a LUN that is taken down, and what to do about that."""
    is_seen = found.kind == "disk" or not found.missing
    if is_seen and (vm := holders.running_vm(host.items[disk_of(found)].facts)):
        holder, advice = vm, "stop the VM, or detach the disk from it"
    elif domain := _harmed_domain(found, host, wanted, options):
        holder, advice = f"{domain} has it", domain.remedy
    else:
        return None
    return f"{holder}; {'--unplug takes it from the VM' if found.kind == 'lun' else advice}"


def _parts(disk: Key, items: Items) -> list[Item]:
    """What has a disk's data: its LUNs, or itself."""
    if items[disk].settings["type"] == "blk":
        return [items[disk]]
    return [item for item in items.values() if item.kind == "lun" and disk_of(item) == disk]


def repointing(
    item: Item, found: Items, wanted: Items, final: Items, may_appear: bool
) -> str | None:
    """How a VM that is stopped, or that waits for a missing disk, would go on with other data.

    `item` is a disk or a LUN that is to be made, and `final` is the host after the plan.
    """
    if not (disk := found.get(disk_of(item))):
        return None
    if disk.settings["type"] != final[disk.key].settings["type"]:
        # Then it is enough that some of the old data is among the new.
        olds, news = (_parts(disk.key, items) for items in (found, wanted))
        news = news if item.key == disk.key else []
    else:
        olds, news = [found[item.key]] if item.key in found else [], [item]
    changes = [
        None
        if may_appear and is_unseen_volume(old.bdev)
        else places.upheaval(old.bdev, new.bdev, found, final)
        for old in olds
        for new in news
        if new.bdev
    ]
    if not changes or not all(changes):
        return None
    return f"{changes[0]}; if that is meant, and its VM is stopped, give --repoint {disk.name}"
