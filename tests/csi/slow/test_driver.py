"""The CSI driver: its conformance suite, and what that leaves out."""

import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.blk import Disk
from support.daemon import BUILD, built
from support.memory import MIB
from support.waiting import wait_until


def test_csi_sanity_passes(driver, tmp_path):
    # The suite looks for the target in its own mount namespace, where the folder is there too.
    command = [built(BUILD / "csi/csi-sanity"), f"--csi.endpoint={driver.socket}"]
    command += [f"--csi.mountdir={tmp_path}/mount", f"--csi.stagingdir={tmp_path}/stage"]
    command += [f"--csi.testvolumesize={32 * MIB}", f"--csi.testvolumeexpandsize={64 * MIB}"]
    run = subprocess.run(
        [*command, "--ginkgo.no-color"], capture_output=True, text=True, timeout=240, check=False
    )
    assert run.returncode == 0, run.stdout[-20_000:] + run.stderr
    # It skips what a driver does not offer, so one that offered nothing would pass too.
    assert int(re.search(r"(\d+) Passed \| 0 Failed", run.stdout)[1]) >= 55, run.stdout[-300:]
    driver.assert_nothing_is_left()


def connect(driver, pod):
    return driver.rig.adopt(Disk(driver.socket_for(pod).resolve())).open()


def superblock(driver, pod):
    """The file system's size in MiB, and its UUID."""
    data = connect(driver, pod).read(2, 1024)
    driver.rig.disconnect()
    assert data[56:58] == b"\x53\xef"
    return int.from_bytes(data[4:8], "little") * 4096 // MIB, data[104:120]


def test_a_volume_is_for_one_pod_and_only_under_kata(driver):
    volume = driver.create("data", parameters={"csi.storage.k8s.io/pvc/namespace": "acme"})
    about = {"csi.storage.k8s.io/pod.name": "web-0", "csi.storage.k8s.io/pod.namespace": "acme"}
    driver.publish(volume, "a", volume_context=about)
    vm = connect(driver, "a")
    driver.publish(volume, "a", volume_context=about)
    driver.publish(volume, "a", "AlreadyExists", readonly=True)
    driver.publish(volume, "b", "FailedPrecondition")
    driver.unpublish(volume, "b")
    driver.unpublish(volume, "a", "FailedPrecondition")
    driver.call("DeleteVolume", "FailedPrecondition", volume_id=volume)
    driver.expand(volume, "a", 64, "FailedPrecondition")
    vm.verify(sector=60_000)
    (account,) = driver.rpc("vhost_get_usage")
    assert {key: account["labels"][key] for key in ("tenant", "vm")} == {
        "tenant": "acme",
        "vm": "acme/web-0",
    }
    with pytest.raises(OSError, match="Read-only file system"):
        Path(f"/proc/{driver.process.pid}/root{driver.target('a')}/lost").touch()
    driver.rig.disconnect()
    driver.unpublish(volume, "a")
    driver.call("DeleteVolume", volume_id=volume)
    driver.assert_nothing_is_left()


def test_a_file_system_is_made_once_whatever_restarts(driver):
    volume = driver.create("data")
    driver.publish(volume, "a")
    first = superblock(driver, "a")
    # A reboot, after which the pod is another.
    driver.close()
    shutil.rmtree(driver.kata)
    driver.rig.crash()
    driver.start()
    assert driver.create("data") == volume
    driver.publish(volume, "b", readonly=True)
    assert superblock(driver, "b") == first
    assert driver.rig.controller(f"csi-{volume}")["backend_specific"]["block"]["readonly"]


@pytest.fixture
def tools():
    """A folder that the tools' users can reach."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder)


@pytest.mark.parametrize("ending", ["exit 1", "exec /bin/sleep 100"], ids=["fails", "is-killed"])
def test_a_growth_that_goes_wrong_is_taken_back(driver, tools, ending):
    volume = driver.create("data")
    driver.publish(volume, "a")
    _, uuid = superblock(driver, "a")
    wreck = "/bin/dd if=/dev/zero of=$1 bs=4k count=8 conv=notrunc,fsync"
    (tools / "resize2fs").write_text(f"#!/bin/sh\n{wreck} && id -u >{tools}/ran\n{ending}\n")
    (tools / "resize2fs").chmod(0o755)
    driver.close()
    driver.start(PATH=f"{tools}:{os.environ['PATH']}")
    with ThreadPoolExecutor() as pool:
        failure = "Unknown" if ending == "exit 1" else "Unavailable"
        growth = pool.submit(driver.expand, volume, "a", 64, failure)
        user = wait_until(lambda: (tools / "ran").exists() and (tools / "ran").read_text(), "it")
        assert int(user) != 0
        if ending == "exit 1":
            growth.result()
            assert superblock(driver, "a") == (32, uuid)
        driver.close()
        growth.result()
    driver.start()
    assert driver.expand(volume, "a", 64) == {"capacityBytes": str(64 * MIB)}
    assert (superblock(driver, "a"), driver.volumes()) == ((64, uuid), ["data"])


def test_others_volumes_and_absent_stores_are_not_taken_for_deleted(driver):
    foreign = driver.rpc("bdev_lvol_create", lvs_name="pool", lvol_name="vm1", size_in_mib=32)
    volume = driver.create("data")
    backup = driver.rpc("bdev_lvol_snapshot", lvol_name=volume, snapshot_name="nightly")
    for other in (foreign, backup, "pool/vm1", foreign.upper()):
        driver.publish(other, "a", "NotFound")
        driver.call("DeleteVolume", volume_id=other)
        driver.call("DeleteSnapshot", snapshot_id=other)
    driver.call("DeleteSnapshot", snapshot_id=volume)
    driver.create("vm1", code="AlreadyExists")
    driver.create("new", code="InvalidArgument", parameters={"stroe": "pool"})
    driver.create("new", code="NotFound", parameters={"limitGroup": "absent"})
    assert driver.volumes() == ["data", "nightly", "vm1"]
    driver.rpc("bdev_lvol_close_lvstore", lvs_name="pool")
    driver.call("DeleteVolume", "Unavailable", volume_id=volume)


def test_a_class_can_name_a_limit_group(driver):
    driver.rpc("bdev_set_qos_group", name="gold", rw_ios_per_sec=5000)
    volume = driver.create("data", parameters={"limitGroup": "gold"})
    assert driver.rig.describe(volume)["qos_group"] == "gold"


@pytest.mark.parametrize("driver", [["--hypervisor=dragonball"]], indirect=True)
def test_dragonball_is_given_the_socket_itself(driver):
    volume = driver.create("data")
    driver.publish(volume, "a")
    socket = str(driver.rig.daemon.socket(f"csi-{volume}"))
    assert driver.description("a") == {"volume-type": "spdkvol", "device": socket, "fstype": "ext4"}
    driver.unpublish(volume, "a")
    driver.call("DeleteVolume", volume_id=volume)
    driver.assert_nothing_is_left()
