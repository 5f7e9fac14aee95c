"""Guest memory on hugepages, alone and mixed with a memfd. The other tests use a memfd."""

from pathlib import Path

import pytest

from guest.rig import GuestDisk, booted, export_file, sparse_file
from ringway_vm import Memory
from support.host import mounted, spare_hugepages

HUGE_MIB = 384


@pytest.fixture
def hugetlbfs(tmp_path):
    options = ("-t", "hugetlbfs", "-o", "pagesize=2M")
    with spare_hugepages(HUGE_MIB // 2), mounted("none", tmp_path / "huge", *options) as folder:
        yield folder


@pytest.mark.parametrize("mixed", [False, True], ids=["hugepages", "mixed"])
def test_fio_verifies(hugetlbfs, daemon, tmp_path, mixed):
    memory = [Memory(HUGE_MIB, hugetlbfs), *([Memory(256)] if mixed else [])]
    exports = [
        export_file(daemon, sparse_file(tmp_path / "split", 8)),
        export_file(daemon, sparse_file(tmp_path / "packed", 8), backend="aio", packed=True),
    ]
    with booted(exports, memory=memory) as guest:
        # Each CPU has a job of fio's, whose buffers come from that CPU's node.
        nodes = guest.run("cat /sys/devices/system/node/node*/cpulist").stdout.split()
        assert nodes == (["0", "1"] if mixed else ["0-1"])
        for export in exports:
            GuestDisk(guest, export).verify()

        mapped = Path(f"/proc/{daemon.pid}/maps").read_text()
        assert str(hugetlbfs) in mapped
        assert ("memfd:memory-backend-memfd" in mapped) == mixed
