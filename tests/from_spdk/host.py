"""A daemon that imports the recorded stores."""

import base64

from from_spdk.recorded import digest, image, volumes_of
from images.host import ImageHost
from support.memory import KIB, MIB


class Host(ImageHost):
    """A daemon with the store `pool`, and a store of SPDK's in the file `source`."""

    def __init__(self, rig, **options):
        super().__init__(rig, 128 * MIB, **{"cluster_sz": 16 * KIB} | options)
        self.source = self.folder / "spdk.img"

    def put(self, data):
        """Takes bytes, or the name of a recorded store."""
        self.source.write_bytes(image(data) if isinstance(data, str) else data)

    def bring(self, *flags, status=0):
        return self.run("store", "import-spdk", self.source, "pool", *flags, status=status)

    def refusal(self, *flags):
        before = self.volumes()
        message = self.bring(*flags, status=1)
        assert self.volumes() == before
        return message

    def _pieces(self, name):
        offset = 0
        while extents := self.rig.rpc("bdev_lvol_get_extents", name=name, offset=offset):
            for extent in extents:
                offset = extent["offset"] + extent["length"]
                for at in range(extent["offset"], offset, MIB):
                    place = {"offset": at, "length": min(MIB, offset - at)}
                    yield at, base64.b64decode(self.rig.rpc("bdev_lvol_read", name=name, **place))

    def found(self):
        """In the form of the recorded facts."""
        return {
            name: volume | {"digest": digest(self._pieces(volume["uuid"]))}
            for name, volume in volumes_of(self.rig.rpc).items()
        }
