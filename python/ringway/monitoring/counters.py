"""The daemon's counters of a bdev, and its histogram of latencies."""

import base64
import errno
import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

from ringway.client import Client
from ringway.errors import RpcError


class Operation(NamedTuple):
    """The names of its counters in bdev_get_iostat."""

    requests: str
    size: str | None
    ticks: str


OPERATIONS = {
    "read": Operation("num_read_ops", "bytes_read", "read_latency_ticks"),
    "write": Operation("num_write_ops", "bytes_written", "write_latency_ticks"),
    "discard": Operation("num_unmap_ops", "bytes_unmapped", "unmap_latency_ticks"),
    "write_zeroes": Operation("num_write_zeroes_ops", "bytes_zeroed", "write_zeroes_latency_ticks"),
    "flush": Operation("num_flush_ops", None, "flush_latency_ticks"),
}


@dataclass(frozen=True)
class Latencies:
    """How many requests took each time, in seconds. A time is the middle of a bucket."""

    counts: dict[float, int]

    @classmethod
    def of(cls, client: Client, bdev: str) -> "Latencies":
        """Empty for a bdev that has just been deleted."""
        try:
            histogram = client.bdev_get_histogram(bdev)
        except RpcError as error:
            if error.code != -errno.ENODEV:
                raise
            return cls({})
        steps, rate = 1 << histogram["granularity"], histogram["tsc_rate"]

        def start(bucket: int) -> int:
            power, step = divmod(bucket, steps)
            return (steps + step) << (power - 1) if power else step

        buckets = struct.iter_unpack("=Q", base64.b64decode(histogram["histogram"]))
        return cls({(start(i) + start(i + 1)) / 2 / rate: n for i, (n,) in enumerate(buckets) if n})

    def since(self, earlier: "Latencies") -> "Latencies":
        """All of these, if the histogram was cleared in between."""
        if any(self.counts.get(time, 0) < count for time, count in earlier.counts.items()):
            return self
        return Latencies({t: n - earlier.counts.get(t, 0) for t, n in self.counts.items()})

    def percentile(self, percent: float) -> float | None:
        left = math.ceil(sum(self.counts.values()) * percent / 100)
        for time, count in self.counts.items():
            left -= count
            if count and left <= 0:
                return time
        return None

    def up_to(self, seconds: float) -> int:
        return sum(count for time, count in self.counts.items() if time <= seconds)

    def total_seconds(self) -> float:
        return sum(time * count for time, count in self.counts.items())
