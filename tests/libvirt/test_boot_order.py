"""Which disk a domain boots from. The guest is a boot sector, which marks its own disk."""

import pytest

from support.waiting import wait_until

# With int 13h, it copies itself to the next sector of the drive that the BIOS names, and halts.
CODE = "31db 8ec3 bb007c b80103 b90200 30f6 cd13 f4 ebfd"
BOOT_SECTOR = bytes.fromhex(CODE).ljust(510, b"\0") + b"\x55\xaa"


@pytest.fixture
def boots_from(serve):
    """Serves three bootable disks. Starts a domain, and returns the name of the one that ran."""
    names = ("scsi", "blk", "other")
    files = {name: serve(name, scsi=name == "scsi", content=BOOT_SECTOR) for name in names}

    def marked():
        return [name for name, file in files.items() if file.read_bytes()[512:1024] == BOOT_SECTOR]

    def start(domain):
        domain.create()
        (name,) = wait_until(marked, "a boot sector to run")
        return name

    return start


@pytest.mark.parametrize(
    "names", [("scsi", "blk"), ("blk", "scsi"), ("other", "scsi", "blk")], ids="-".join
)
def test_a_domain_boots_from_its_first_controller(libvirtd, domain_xml, boots_from, names):
    assert boots_from(libvirtd.define(domain_xml("vm", *names))) == names[0]


@pytest.mark.parametrize("index", [0, 1], ids=["generated", "as-0.1.0-wrote-it"])
def test_an_attached_disk_leaves_scsi_first(libvirtd, ringway, domain_xml, boots_from, index):
    xml = domain_xml("vm", "scsi")
    assert xml.count("bootindex=0") == 1
    domain = libvirtd.define(xml.replace("bootindex=0", f"bootindex={index}"))
    ringway("attach", "vm", "blk")
    assert boots_from(domain) == "scsi"


def test_attaching_again_repairs_a_domain_that_no_longer_starts(
    libvirtd, ringway, domain_xml, boots_from
):
    domain = libvirtd.define(domain_xml("vm", "scsi", "blk").replace("bootindex=0", "bootindex=1"))
    assert "from its next start" in ringway("attach", "vm", "blk")
    assert boots_from(domain) == "scsi"


def test_an_attached_disk_goes_behind_one_that_boots_by_its_name(
    libvirtd, ringway, domain_xml, boots_from
):
    xml = domain_xml("vm", "blk", "--target=vdb")
    assert xml.count('<boot order="1" />') == 1
    domain = libvirtd.define(xml.replace('<boot order="1" />', ""))
    assert "as vdc" in ringway("attach", "vm", "other")
    assert boots_from(domain) == "blk"
