"""python/pyproject.toml has the version, and all else follows it."""

import re

from support.daemon import ROOT

(VERSION,) = re.findall(
    r'^version = "(.*)"', (ROOT / "python/pyproject.toml").read_text(), re.MULTILINE
)


def test_the_daemon_has_it(daemon):
    assert daemon.rpc("spdk_get_version")["ringway_version"] == VERSION


def test_the_ansible_collection_has_it():
    assert f"version: {VERSION}" in (ROOT / "ansible/galaxy.yml").read_text().splitlines()
