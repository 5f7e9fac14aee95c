"""Settings for Cloud Hypervisor and Firecracker, and sessions that negotiate as those two do."""

import json
import re
import shlex

import pytest

from support.blk import BlkFeature
from support.vhost_user import Feature, Protocol

AWKWARD = 'a,id=b "c" [d $(false) '


def anonymous(text):
    """Without the ids' checksums, which follow from the test's folder."""
    return re.sub(r"(?<=[-_])[0-9a-f]{8}\b", "X", text)


def test_cloud_hypervisors_command_line_and_api_say_the_same(op):
    op.rig.serve("root")
    op.rig.serve(AWKWARD)
    folder = op.daemon.socket_dir
    quoted = f'"{folder}/a,id=b ""c"" [d $(false) "'
    line = f"cloud-hypervisor-args root {shlex.quote(AWKWARD)} --memory 1G --hugepages --queues 2"
    assert shlex.split(anonymous(op.ok(line))) == [
        *("--memory", "size=1024M,shared=on,hugepages=on", "--disk"),
        f"id=ringway-root-X,vhost_user=on,socket={folder}/root,num_queues=2",
        f"id=ringway-a_id_b__c___d___false__-X,vhost_user=on,socket={quoted},num_queues=2",
    ]
    config = json.loads(op.ok(f"{line} --api"))
    assert config["memory"] == {"size": 1 << 30, "shared": True, "hugepages": True}
    assert config["disks"][1]["vhost_socket"] == f"{folder}/{AWKWARD}"
    assert anonymous(op.ok("cloud-hypervisor-args root --no-memory --queue-size 256 --lines")) == (
        f"--disk\nid=ringway-root-X,vhost_user=on,socket={folder}/root,queue_size=256\n"
    )


def test_firecrackers_drives_have_only_what_it_takes_with_a_socket(op):
    op.rig.serve("root", readonly=True)
    op.rig.serve("data.1")
    line = (
        "firecracker-config root data.1 --boot --kernel /k --boot-args quiet --cpus 2 --hugepages"
    )
    assert json.loads(anonymous(op.ok(line))) == {
        "drives": [
            {
                "drive_id": f"ringway_{name.replace('.', '_')}_X",
                "is_root_device": name == "root",
                "cache_type": "Writeback",
                "socket": str(op.daemon.socket(name)),
            }
            for name in ("root", "data.1")
        ],
        "boot-source": {"kernel_image_path": "/k", "boot_args": "quiet"},
        "machine-config": {"vcpu_count": 2, "mem_size_mib": 2048, "huge_pages": "2M"},
    }
    assert json.loads(op.ok("firecracker-config root")).keys() == {"drives"}


def test_a_disk_that_would_not_work_is_refused(op):
    op.ok("disk create hba --scsi")
    op.rig.serve("client", connect_to=str(op.daemon.dir / "vmm"))
    op.rig.serve("large", block_size=4096)
    for verb in ("cloud-hypervisor-args", "firecracker-config"):
        op.refused(f"{verb} hba", "has no SCSI")
        op.refused(f"{verb} client", "--connect-to")
        op.refused(f"{verb} ghost", "no controller 'ghost'")
    op.refused("firecracker-config large", "4096 bytes", "--block-size 512")
    op.refused("firecracker-config large --cpus 2", "needs --kernel")


# Neither takes a channel from the back end. Firecracker asks for no acknowledgements, and passes
# on none of the limits of a request.
FIRECRACKER = Feature.VERSION_1 | Feature.EVENT_IDX | Feature.PROTOCOL_FEATURES


@pytest.mark.parametrize(
    "options",
    [
        {"without": ~int(FIRECRACKER | BlkFeature.FLUSH), "protocol": Protocol.CONFIG},
        {"protocol": Protocol.CONFIG | Protocol.MQ | Protocol.REPLY_ACK | Protocol.INFLIGHT_SHMFD},
    ],
    ids=["firecracker", "cloud-hypervisor"],
)
def test_their_sessions_work_and_can_ask_for_a_new_size(pool, options):
    pool.ok("volume create pool/a 8M --disk vm0")
    disk = pool.rig.connect(ring_size=256, **options)
    disk.verify()
    disk.flush()
    pool.rpc("bdev_lvol_resize", name="pool/a", size_in_mib=16)
    assert int.from_bytes(disk.config(0, 60)[:8], "little") == (16 << 20) // 512
    disk.verify(sector=20_000)
