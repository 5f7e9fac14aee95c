"""The reader of SPDK's stores trusts nothing. These change stores that SPDK wrote."""

import random
import struct
from contextlib import suppress

import pytest
from crc32c import crc32c

from from_spdk.recorded import digest, facts, image
from ringway.errors import RefusedError
from ringway.spdk.importing import plan
from ringway.spdk.volumes import Store

PAGE = 4096
FLAGS, RUNS, TABLE = 3, 1, 5


class Image:
    """A source in memory."""

    name = "it"

    def __init__(self, name):
        self.data = bytearray(image(name))
        self.size = len(self.data)
        self.first, self.count = struct.unpack_from("<II", self.data, 48)
        self.ids = {volume.name: volume.blob.id for volume in Store(self).volumes}

    def read(self, view, offset):
        assert 0 <= offset <= offset + len(view) <= self.size
        view[:] = self.data[offset : offset + len(view)]

    def page(self, number):
        return (self.first + number) * PAGE

    def head(self, name):
        return self.page(self.ids[name] & 0xFFFFFFFF)

    def body(self, name, wanted):
        """Where the contents of a volume's descriptor start."""
        at = self.head(name) + 16
        while self.data[at] != wanted:
            at += 5 + struct.unpack_from("<I", self.data, at + 1)[0]
        return at + 5

    def after(self, name, text):
        return self.data.index(text, self.head(name), self.head(name) + PAGE) + len(text)

    def entries(self, name):
        """Where the clusters of its first extent page are."""
        return self.page(self.word(self.body(name, TABLE) + 8)) + 25

    def word(self, at):
        return struct.unpack_from("<I", self.data, at)[0]

    def set(self, at, form, *values):
        """Changes a page, and corrects its checksum."""
        struct.pack_into(f"<{form}", self.data, at, *values)
        start = at - at % PAGE
        struct.pack_into(
            "<I", self.data, start + PAGE - 4, crc32c(self.data[start : start + PAGE - 4])
        )

    def flip(self, at):
        self.data[at] ^= 1


DAMAGE = {
    "does not begin with": lambda i: i.flip(0),
    "superblock has a wrong checksum": lambda i: i.flip(200),
    "its version is 4": lambda i: i.set(8, "I", 4),
    "impossible layout": lambda i: i.set(28, "I", 0),
    "gives an impossible": lambda i: i.set(52, "I", 1 << 30),
    "not a volume store": lambda i: i.set(56, "16s", b"BLOBFS"),
    "are there": lambda i: setattr(i, "size", i.size - PAGE),
    "blocks have 520": lambda i: i.set(88, "I", 520),
    "with its name is missing": lambda i: i.set(20, "Q", 7),
    "page": lambda i: i.flip(i.head("vm") + 100),
    "has a wrong checksum": lambda i: i.flip(i.entries("vm")),
    "does not continue": lambda i: i.set(i.head("vm") + PAGE - 8, "I", i.ids["vm"] & 0xFFFF),
    "which cannot be": lambda i: i.set(i.body("vm", TABLE) + 8, "I", i.count),
    "is not the map": lambda i: i.set(i.entries("vm") - 4, "I", 512),
    "overruns": lambda i: i.set(i.body("vm", FLAGS) - 4, "I", 5000),
    "wrong length": lambda i: i.set(i.body("vm", FLAGS) - 4, "I", 8),
    "needs the features 0x10": lambda i: i.set(i.body("vm", FLAGS), "Q", 0x17),
    "the limit is": lambda i: i.set(i.body("vm", TABLE), "Q", 1 << 60),
    "ends early": lambda i: i.set(i.body("vm", TABLE), "Q", 1 << 20),
    "outside the store's data": lambda i: i.set(i.entries("vm"), "I", 1),
    "is outside": lambda i: i.set(i.entries("vm"), "I", 1 << 20),
    "used twice": lambda i: i.set(i.entries("vm"), "I", i.word(i.entries("thick"))),
    "missing or writable": lambda i: i.set(i.after("vm", b"SNAP"), "Q", i.ids["thick"]),
    "is missing or": lambda i: i.set(i.after("vm", b"SNAP"), "Q", 5),
    "from each other": lambda i: i.set(i.after("monday", b"SNAP"), "Q", i.ids["wednesday"]),
    "has no UUID": lambda i: i.set(i.after("vm", b"uuid"), "1s", b"x"),
    "have the name 'empty'": lambda i: i.set(i.after("thick", b"name"), "5s", b"empty"),
    "cannot have": lambda i: i.set(i.after("thick", b"name"), "2s", b"\xff\x1b"),
}


@pytest.mark.parametrize("name", ["tree", "killed"])
@pytest.mark.parametrize("words", DAMAGE)
def test_damage_is_refused_with_its_cause(name, words):
    DAMAGE[words](source := Image(name))
    with pytest.raises(RefusedError, match=words):
        plan(Store(source))


def test_a_volume_is_not_lost_to_a_bit_of_the_list():
    source = Image("tree")
    source.flip(source.word(72) * PAGE + 5 + (source.ids["vm"] & 0xFFFF) // 8)
    with pytest.raises(RefusedError, match="list of volumes"):
        Store(source)


def test_the_map_of_runs_that_older_releases_wrote():
    """The table of `thick` is rewritten in that form, which 26.05 reads and no longer makes."""
    source = Image("tree")
    (before,) = (each for each in Store(source).volumes if each.name == "thick")
    runs = []
    for _, cluster in before.blob.clusters():
        if runs and sum(runs[-1]) == cluster:
            runs[-1][1] += 1
        else:
            runs.append([cluster, 1])
    words = [word for run in [*runs, [0, 600]] for word in run]
    source.set(source.body("thick", TABLE) - 5, f"BI{len(words)}I16x", RUNS, 4 * len(words), *words)

    store = Store(source)
    (volume,) = (each for each in store.volumes if each.name == "thick")
    assert volume.size == before.size + 600 * store.cluster_bytes
    store.read(volume, view := memoryview(bytearray(b"x" * volume.size)), 0)
    assert digest([(0, bytes(view))]) == facts("tree")["thick"]["digest"]


def test_random_changes_with_corrected_checksums_are_read_or_refused():
    source, chance = Image("killed"), random.Random(1)
    pages = [
        0,
        *(source.page(n) for n in range(source.count) if source.word(source.page(n) + 4092)),
    ]
    accepted = 0
    for _ in range(400):
        start = chance.choice(pages)
        saved = source.data[start : start + PAGE]
        for _ in range(chance.randint(1, 3)):
            form, value = chance.choice([("B", chance.randrange(8)), ("B", 255), ("I", 2**32 - 1)])
            source.set(start + chance.randrange(170), form, value)
        with suppress(RefusedError):
            for step in plan(store := Store(source)):
                for begin, end in store.changes(*step)[-2:]:
                    store.read(step.volume, memoryview(bytearray(end - begin)), begin)
            accepted += 1
        source.data[start : start + PAGE] = saved
    assert 0 < accepted < 400
