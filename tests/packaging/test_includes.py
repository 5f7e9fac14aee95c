"""scripts/check-includes, which `make lint` runs."""

import shutil
import subprocess

import pytest

from support.daemon import ROOT

FOLDERS = ("base", "nvme", "bdev", "vhost", "target", "lib", "perf", "scripts")


@pytest.mark.parametrize(
    ("file", "header", "complaint"),
    [
        ("bdev/core/io.c", "base/clock.h", None),
        ("bdev/core/io.c", "bdev/backends/memory.h", "bdev/core/ may include only"),
        ("vhost/ring/queue.c", "vhost/session/session.h", "vhost/ring/ may include only"),
        ("bdev/core/splitter.c", "bdev/core/io.h", "in a circle"),
        ("vhost/session/holder.c", "vhost/session/session.h", "in a circle"),
        ("target/objects/sync.c", "target/objects/commit.h", "in a circle"),
        ("target/config.h", "target/startup.h", "in a circle"),
    ],
)
def test_an_include_against_the_order_is_refused(tmp_path, file, header, complaint):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / file).open("a") as source:
        source.write(f'#include "{header}"\n')
    script = tmp_path / "scripts/check-includes"
    done = subprocess.run([script], capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == bool(complaint), done.stderr
    assert not complaint or complaint in done.stderr
