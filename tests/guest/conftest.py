"""Fixtures for the tests that boot a guest."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

pytest.register_assert_rewrite("guest.rig")

HUGEPAGES = Path("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages")


@pytest.fixture
def hugetlbfs(tmp_path):
    """hugetlbfs(size_mib) adds that much to the host's hugepages, and returns a mount of them."""

    def add_pages(count):
        before = int(HUGEPAGES.read_text())
        HUGEPAGES.write_text(str(max(0, before + count)))
        return int(HUGEPAGES.read_text()) - before

    def mount(size_mib):
        try:
            added = add_pages(size_mib // 2)
        except OSError as error:
            pytest.skip(f"cannot reserve hugepages, which takes root: {error}")
        stack.callback(add_pages, -added)
        if added < size_mib // 2:
            pytest.skip(f"the host has no {size_mib} MiB to spare for hugepages")
        folder = tmp_path / "hugepages"
        folder.mkdir()
        command = ["mount", "-t", "hugetlbfs", "-o", "pagesize=2M", "none", folder]
        mounted = subprocess.run(command, capture_output=True, text=True, check=False)
        if mounted.returncode != 0:
            pytest.skip(f"cannot mount hugetlbfs: {mounted.stderr}")
        stack.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
        return folder

    with ExitStack() as stack:
        yield mount
