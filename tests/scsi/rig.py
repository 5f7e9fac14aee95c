"""Sets up SCSI controllers and initiators on a Rig, which also takes them down."""

import itertools

from support.memory import MIB
from support.rig import CPUS, Fault
from support.scsi import POWER_ON, REQUEST_QUEUE, Initiator

ALL_CORES = ("-m", f"[{','.join(map(str, CPUS[:2]))}]")


class ScsiRig:
    def __init__(self, rig):
        self.rig, self.rpc = rig, rig.rpc

    def create(self, ctrlr="vm0", **params):
        self.rpc("vhost_create_scsi_controller", ctrlr=ctrlr, **{"packed_ring": True} | params)

    def add(self, bdev, target=0, ctrlr="vm0", **params):
        method = "vhost_scsi_controller_add_target"
        return self.rpc(method, ctrlr=ctrlr, scsi_target_num=target, bdev_name=bdev, **params)

    def remove(self, target=0, ctrlr="vm0", **params):
        self.rpc(
            "vhost_scsi_controller_remove_target", ctrlr=ctrlr, scsi_target_num=target, **params
        )

    def faulty_bdev(self, name="disk", kind="malloc", size=4 * MIB):
        base = self.rig.bdev(f"{name}-base", kind, size)
        self.rig.faults[name] = Fault(self.rig.daemon, name, base)
        return self.rig.faults[name]

    def connect(self, ctrlr="vm0", **options):
        return self.rig.adopt(Initiator(self.rig.daemon.socket(ctrlr), **options)).open()

    def serve(self, bdev="disk", ctrlr="vm0", params=None, **options):
        """Serve a bdev as LUN 0 of a new controller, and return an initiator that is ready."""
        self.create(ctrlr)
        self.add(bdev, ctrlr=ctrlr, **params or {})
        initiator = self.connect(ctrlr, **options)
        assert initiator.attentions() == [POWER_ON]
        return initiator

    def share(self, count=2, bdev="disk"):
        """Initiators of as many controllers. Each has a request queue on each reactor."""
        initiators = [self.serve(bdev, f"vm{i}", {"shared": True}, queues=2) for i in range(count)]
        for i, (queue, cpu) in itertools.product(range(count), enumerate(CPUS[:2], REQUEST_QUEUE)):
            self.rpc("vhost_move_queue", ctrlr=f"vm{i}", queue=queue, lcore=cpu)
        return initiators

    def settle(self):
        """Take every reactor through many turns: what has not happened by then was not about to."""
        for _ in range(8):
            self.rpc("bdev_get_iostat")
            self.rig.settle()
