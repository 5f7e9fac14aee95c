"""The CSI driver's volumes in a real guest. The test takes the part of Kata's runtime and agent."""

from contextlib import contextmanager

from ringway_vm import Guest, Machine

PORTS = ("a", "b")


@contextmanager
def pod(driver, guest, volume, name, port="a", **request):
    """The volume is published, plugged in as Kata does it, and mounted at /mnt/NAME."""
    driver.publish(volume, name, **request)
    mount = driver.description(name)
    # Its own path is too long for a socket's, in a test's folder.
    (link := driver.rig.daemon.dir / name).symlink_to(driver.socket_for(name))
    address = {"type": "unix", "data": {"path": str(link)}}
    backend = {"type": "socket", "data": {"server": False, "addr": address}}
    guest.qmp.call("chardev-add", id=name, backend=backend)
    guest.qmp.call("device_add", driver="vhost-user-blk-pci", id=name, chardev=name, bus=port)
    options = ",".join(mount.get("options", ["defaults"]))
    guest.run(
        f"until found=$(grep -lx {volume[:20]} /sys/block/vd*/serial 2>&-); do sleep 0.1; done\n"
        f"device=/dev/$(basename $(dirname $found)); until [ -b $device ]; do sleep 0.1; done\n"
        f"mkdir -p /mnt/{name}; mount -t {mount['fstype']} -o {options} $device /mnt/{name}"
    )
    yield f"/mnt/{name}"
    guest.run(f"umount /mnt/{name}")
    guest.qmp.call("device_del", id=name)
    while guest.qmp.wait_event("DEVICE_DELETED").get("device") != name:
        pass
    guest.qmp.call("chardev-remove", id=name)
    driver.unpublish(volume, name)


def test_data_outlasts_pods_and_follows_snapshots_clones_and_growth(driver):
    def digest(folder):
        return guest.run(f"sha256sum <{folder}/file").stdout

    def fill(folder, mib):
        guest.run(f"dd if=/dev/urandom of={folder}/file bs=1M count={mib} conv=fsync; sync")
        return digest(folder)

    ports = [f"pcie-root-port,id={name},chassis={n}" for n, name in enumerate(PORTS, 1)]
    arguments = [word for port in ports for word in ("-device", port)]
    volume = driver.create("data")
    with Guest(Machine(modules=["ext4", "virtio_blk"], qemu_arguments=arguments)) as guest:
        with pod(driver, guest, volume, "first") as folder:
            before = fill(folder, 1)
            reply = driver.call("CreateSnapshot", name="monday", source_volume_id=volume)
            snapshot = reply["snapshot"]["snapshotId"]
            after = fill(folder, 2)
            source = {"volume": {"volume_id": volume}}
            clone = driver.create("clone", volume_content_source=source)
            with pod(driver, guest, clone, "second", "b") as other:
                assert digest(other) == after
                fill(other, 1)

        # The snapshot is of a mounted file system, so its journal is replayed before it grows.
        source = {"snapshot": {"snapshot_id": snapshot}}
        restored = driver.create("restored", 128, volume_content_source=source)
        driver.call("DeleteSnapshot", snapshot_id=snapshot)
        driver.publish(volume, "fourth")
        driver.expand(volume, "fourth", 128)
        for each, name, expected in ((restored, "third", before), (volume, "fourth", after)):
            with pod(driver, guest, each, name) as folder:
                assert digest(folder) == expected
                guest.run(f"fallocate -l 100M {folder}/large")
        with pod(driver, guest, volume, "fifth", readonly=True) as folder:
            assert digest(folder) == after
            guest.run(f"! touch {folder}/new")
        assert "EXT4-fs error" not in guest.kernel_log()
    for each in (volume, clone, restored):
        driver.call("DeleteVolume", volume_id=each)
    driver.assert_nothing_is_left()
