"""Which of a host's objects a selector chooses."""

from dataclasses import dataclass

from ringway.desired.host import Host
from ringway.desired.model import Item, Key, disk_of
from ringway.labels import Labels, Selector


def labels_of(item: Item | None) -> Labels:
    return dict(item.facts.get("labels") or item.settings.get("labels") or {}) if item else {}


@dataclass(frozen=True)
class Selection:
    """Names. A bdev that a disk serves is judged by its volume's labels under the disk's."""

    bdevs: set[str]
    disks: set[str]
    groups: set[str]

    @classmethod
    def of(cls, host: Host, selector: Selector) -> "Selection":
        def own(bdev: str) -> Labels:
            return labels_of(host.items.get(Key("volume", bdev)))

        items = host.items.values()
        served = [
            (disk_of(item).name if item.kind == "lun" else item.name, item.bdev)
            for item in items
            if item.kind in ("disk", "lun") and item.bdev
        ]
        chosen = [
            (disk, bdev)
            for disk, bdev in served
            if selector.matches(own(bdev) | labels_of(host.items.get(Key("disk", disk))))
        ]
        loose = host.bdevs.keys() - {bdev for _, bdev in served}
        bdevs = {bdev for _, bdev in chosen} | {b for b in loose if selector.matches(own(b))}
        serving = {disk for disk, _ in served}
        empty = (item for item in items if item.kind == "disk" and item.name not in serving)
        disks = {disk for disk, _ in chosen}
        disks |= {item.name for item in empty if selector.matches(labels_of(item))}
        members = (item for item in items if item.kind == "limit" and item.name in bdevs)
        groups = {item.settings["group"] for item in members if item.settings["group"]}
        if not selector:
            groups = {item.name for item in items if item.kind == "group"}
        return cls(bdevs, disks, groups)
