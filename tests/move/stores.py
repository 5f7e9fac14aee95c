"""Stores on files, with a fault injector under each."""

from click.testing import CliRunner

from move.scribe import Scribe
from ringway.cli import main
from ringway.results import has_ended
from support.memory import KIB, MIB
from support.rig import Fault
from support.waiting import wait_until


class Stores:
    """The store NAME is on the bdev NAME-drive."""

    def __init__(self, rig, *names, faulty=True, size=48 * MIB):
        self.rig, self.client, self.faulty = rig, rig.daemon.client, faulty
        self.faults = {}
        for index, name in enumerate(names):
            rig.file(name, size)
            self.attach(name)
            self.client.bdev_lvol_create_lvstore(
                f"{name}-drive", name, cluster_sz=64 * KIB >> index
            )

    def attach(self, name):
        base = f"{name}-file" if self.faulty else f"{name}-drive"
        if base not in self.rig.bdev_names():
            self.rig.bdev(base, "uring", filename=str(self.rig.file(name)))
        if self.faulty:
            fault = Fault(self.rig.daemon, f"{name}-drive", base)
            self.faults[name] = self.rig.faults[fault.name] = fault

    def detach(self, name):
        self.rig.rpc("test_fault_delete", name=f"{name}-drive", force=True)

    def serve(self, alias, mib=4, ctrlr="vm0", flushes=True, **params):
        """Make a volume with a disk, and return its guest, which has written a little."""
        self.client.bdev_lvol_create(*alias.split("/"), mib, thin_provision=True)
        self.rig.export(ctrlr, alias, **params)
        guest = Scribe(self.rig.connect(ctrlr), flushes=flushes)
        guest.work()
        return guest

    def volumes(self):
        return {each["alias"]: each for each in self.client.bdev_lvol_get_lvols()}

    def transits(self):
        return {each["alias"]: each["state"] for each in self.client.bdev_lvol_get_transits()}

    def used(self, name):
        (store,) = self.client.bdev_lvol_get_lvstores(name)
        return (store["total_data_clusters"] - store["free_clusters"]) * store["cluster_size"]

    def ended(self, job):
        (job,) = self.client.job_get_jobs(job["id"])
        return job if has_ended(job) else None

    def wait_resolved(self):
        def is_resolved():
            return not self.transits() and all(map(has_ended, self.client.job_get_jobs()))

        wait_until(is_resolved, "the move to be resolved")

    def ringway(self, *words, status=0):
        socket = str(self.rig.daemon.rpc_socket)
        result = CliRunner().invoke(main, ["-s", socket, *map(str, words)], catch_exceptions=False)
        assert status in (None, result.exit_code), result.output
        return result.output
