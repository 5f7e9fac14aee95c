"""Each thing that can go wrong, at each stage of a migration."""

import os
import signal

import pytest

from support.waiting import wait_until


@pytest.mark.parametrize("stage", ["copy", "memory", "switch"])
def test_whatever_happens_the_vm_is_on_one_host_with_all_its_data(hosts, stage):
    for trouble in "cancel", "command", "worker", "link", "source", "destination":
        print("---", trouble)
        with hosts.migrate_slowly() if stage == "copy" else hosts.migrate() as command:
            if stage == "copy":
                hosts.wait_for_copy()
            else:
                hosts.wait_for_qemu(command)
            if stage == "switch":
                hosts.switch()
            cause(hosts, command, trouble)
            wait_until(command.has_ended, "the command")
            if trouble not in ("command", "worker"):
                command.wait(0 if stage == "switch" else 1)
        if trouble == "worker":
            with hosts.migrate("--resolve") as command:
                command.wait(0)
        hosts.check(has_moved=stage == "switch")


def cause(hosts, command, trouble):
    if trouble == "cancel":
        command.process.send_signal(signal.SIGINT)
    elif trouble == "command":
        command.process.kill()
    elif trouble == "worker":
        os.kill(command.worker(), signal.SIGKILL)
    elif trouble == "link":
        hosts.sshd.cut()
        hosts.release_copy()
        wait_until(lambda: "Waiting to resolve" in command.output(), "the command to notice")
        if hosts.monitor.has_switched:
            assert set(hosts.home.transits().values()) == {"handed_over"}
        else:
            hosts.guests[0].work()
        hosts.sshd.restore()
    else:
        hosts.crash(hosts.home if trouble == "source" else hosts.away)
        hosts.release_copy()


def test_a_silent_link_holds_the_guest_up_only_for_seconds(hosts):
    with hosts.migrate() as command:
        hosts.wait_for_qemu(command)
        hosts.sshd.relay.keep()
        hosts.until(lambda: hosts.monitor.status == "cancelled", "QEMU to be stopped")
        hosts.guests[0].work()
        hosts.sshd.cut()
        hosts.sshd.restore()
        assert "stays here" in command.wait(1)
    hosts.check(has_moved=False)
