"""`ringway migrate` with an encrypted volume."""

import os

from luks.vault import write_key
from move.scribe import Scribe


def test_an_encrypted_volume_migrates_as_ciphertext(hosts, tmp_path):
    home, key = hosts.home, write_key(tmp_path / "key")
    hosts.guests.pop().disk.disconnect()
    home.rig.wait_sessions(0, "vm1")
    home.client.vhost_delete_controller("vm1")
    home.client.bdev_lvol_delete("pool/vm1")
    home.ringway(
        "volume", "create", "pool/vm1", "2M", "--key-file", key, "--disk", "vm1", "--migratable"
    )
    # With the usual seed it would write what the plain volume's guest does.
    hosts.guests.append(guest := Scribe(home.rig.connect("vm1"), seed="secret"))
    guest.fill()
    before = home.volumes()["pool/vm1"]
    os.rename(key, away := tmp_path / "away")
    with hosts.migrate() as command:
        assert f"cannot read the file '{key}'" in command.wait(1)
    hosts.check(has_moved=False)

    os.rename(away, key)
    with hosts.migrate() as command:
        hosts.wait_for_qemu(command)
        hosts.switch()
        hosts.monitor.status = "completed"
        command.wait(0)
    hosts.check(has_moved=True)
    after = hosts.home.volumes()["pool/vm1"]
    assert (after["size"], after["encryption"]) == (before["size"], before["encryption"])
    hosts.crash(hosts.home)
    guest.verify()
    stored = hosts.home.rig.file("pool").read_bytes()
    samples = [bytes(guest.contents[at : at + 16]) for at in range(0, guest.size, 1 << 18)]
    assert not any(sample in stored for sample in samples if any(sample))
