"""Run in the guest, on vhost-user sockets: the requests that ringway-perf does not make."""

import random
import sys

from support.blk import UNMAP, BlkFeature, Disk, Op, extent
from support.memory import MIB, GuestMemory, Region

for path in sys.argv[1:]:
    # Without flushes, every write has FUA.
    disk = Disk(path, without=BlkFeature.FLUSH, memory=GuestMemory(Region(0, 8 * MIB))).open()
    data = random.randbytes(MIB)
    disk.write(0, data, out_sizes=[16, 512, 1028, 65536, 3, 4096, MIB - 71175], skew=12)
    disk.finish([disk.submit(Op.WRITE_ZEROES, 0, extent(8, 8))])
    disk.finish([disk.submit(Op.WRITE_ZEROES, 0, extent(24, 1200, UNMAP))])
    disk.finish([disk.submit(Op.DISCARD, 0, extent(1920, 128))])
    # QEMU punches a hole, which reads as zeros.
    expected = bytearray(data)
    for sector, count in [(8, 8), (24, 1200), (1920, 128)]:
        expected[sector * 512 : (sector + count) * 512] = bytes(count * 512)
    assert disk.read(0, MIB, in_sizes=[*[16384] * 64, 1]) == expected
    disk.close()
