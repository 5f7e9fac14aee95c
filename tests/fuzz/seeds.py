"""First inputs for each target. Each function named in SEEDS yields them as bytes."""

import json
import struct

from support import nvme_tcp as tcp

# The steps of support/guest.c.
REQUEST, TURN, HOLD, END_IO, LONG, SCRIBBLE, RESTART, OPERATE, CRASH, DAMAGE_RECORD = range(10)


def step(code, layout="", *values, queue=0):
    return struct.pack(f"<B{layout}", code | queue << 4, *values)


TURNS = step(TURN) * 3


def request(header, out=0, back=1, pieces=1, indirect=False, place=0, queue=0):
    """`header` and `out` more bytes to read, and `back` bytes to write."""
    buffers = (place, len(header) + out, 120, back)
    cuts = (pieces - 1, 7, indirect, pieces - 1, 40)
    return step(REQUEST, "BHBHBBBBBB", *buffers, *cuts, len(header), queue=queue) + header


def guests(scripts):
    """Each script on both rings, whose positions are about to wrap."""
    for number, script in enumerate(scripts):
        for packed in (0, 1):
            yield struct.pack("<BBBH", number % 4, packed | number % 2 * 2, 15, 0xFFFD) + script


def blk_request(kind, sector=8, payload=b"", **options):
    return request(struct.pack("<IIQ", kind, 0, sector) + payload, **options)


def blk_requests(**options):
    extent = struct.pack("<QII", 8, 64, 0)
    return [
        blk_request(0, back=16385, place=0, **options),
        blk_request(1, out=16384, place=1, **options),
        blk_request(4, place=2, **options),
        blk_request(8, back=21, place=3, **options),
        blk_request(11, payload=extent, place=4, **options),
        blk_request(13, payload=extent, place=5, **options),
    ]


HELD = step(HOLD) + b"".join(blk_requests()) + TURNS + step(END_IO, "B", 2) + TURNS


def blk():
    layouts = ({}, {"indirect": True}, {"pieces": 4}, {"pieces": 8, "indirect": True})
    scripts = [TURNS.join(blk_requests(**layout)) for layout in layouts]
    scripts += [HELD + step(END_IO, "B", 128) + step(RESTART) + blk_request(4)]
    scripts += [HELD + step(LONG, "HHB", 4097, 1, 16) * 3 + TURNS * 4]
    for part in range(4):
        damage = step(SCRIBBLE, "BHBH", part, 2 if part == 1 else 12, 2, 5)
        scripts += [blk_request(0, back=513, indirect=part == 3) + damage + TURNS]
    yield from guests(scripts)
    # Blocks of 4 KiB in segments of 16 bytes, on a drive that takes 8 KiB at a time.
    yield struct.pack("<BBBH", 5, 0, 15, 0) + step(LONG, "HHB", 4097, 1, 16) + TURNS * 4


def recovery():
    crash = step(CRASH, "H", 0)
    scripts = [HELD + crash + TURNS + HELD + crash + crash]
    # The header's last fields, and the first entry of each kind of record.
    for offset in (8, 12, 14, 16, 18, 32, 34, 38):
        scripts += [HELD + step(DAMAGE_RECORD, "HBH", offset, 2, 3) + crash + TURNS]
    return guests(scripts)


def command(cdb, data=b"", out=0, back=0, lun=0, **options):
    header = struct.pack("<4B4xQ3x32s", 1, 0, 0x40, lun, 7, bytes.fromhex(cdb))
    return request(header + data, out, 108 + back, **options)


def reserve(action, key=0, other=0, kind=0, queue=0):
    keys = struct.pack(">QQ8x", key, other)
    return command(f"5f {action:02x} {kind:02x} 0000 00000018", keys, queue=queue) + TURNS


def manage(function):
    header = struct.pack("<II4B4xQ", 0, function, 1, 0, 0x40, 0, 7)
    return request(header, back=108, place=9, queue=2) + TURNS


# CDBs, without their last zeros.
SCSI_READS = """
    03 01 0000ff, 08 000001 01, 12 00 0000ff, 12 01 0000ff, 12 01 8000ff, 12 01 8300ff,
    12 01 b000ff, 12 01 b100ff, 12 01 b200ff, 1a 00 3f00ff, 5a 10 3f00000000 00ff, 1b 000000 01,
    1e, 25, 28 00 00000001 00 0001, 2f 00 00000001 00 0001, 35, 37 00 00 00000000 00ff,
    88 00 0000000000000001 00000001, 9e 10 0000000000000000 00000020, a0 0000000000 00000100,
    9e 12 0000000000000000 00000040, a3 0c 80 000000 00001000, a3 0c 81 280000 00001000
"""
SCSI_WRITES = """
    0a 000001 01, 2a 08 00000001 00 0001, 2e 02 00000001 00 0001, 2f 02 00000001 00 0001,
    41 08 00000001 00 0009, 8b 00 0000000000000001 00000001, 93 00 0000000000000001 00000009,
    aa 00 00000001 00000001
"""
COMPARE_AND_WRITE = "89 00 0000000000000001 00000001"


def scsi():
    write = command("2a 00 00000001 00 0001", out=512)
    unmap = struct.pack(">HH4xQI4x", 22, 16, 1, 8)
    control_page = bytes(4) + bytes.fromhex("0a0a 0410 08") + bytes(7)
    reports = b"".join(command(f"5e {n:02x} 0000000000 1000", back=4096) + TURNS for n in range(4))
    registered = reserve(0, other=1) + reserve(6, other=2, queue=1)
    scripts = [
        command(cdb, back=4096, pieces=n % 3 + 1) + TURNS
        for n, cdb in enumerate(SCSI_READS.split(","))
    ]
    scripts += [command(cdb, b"\1", out=511) + TURNS for cdb in SCSI_WRITES.split(",")]
    scripts += [
        step(HOLD) + write + command(COMPARE_AND_WRITE, out=1024, place=8, queue=1) + TURNS,
        command("42 000000000000 0018", unmap),
        command("15 10 0000 10", control_page) + TURNS + write,
        registered + reserve(1, 1, kind=3) + reports + reserve(5, 2, 1, 1, queue=1) + write,
        registered + reserve(1, 1, kind=7) + reserve(2, 1, kind=7) + reserve(3, 1),
        request(b"", back=108, queue=3) * 3 + b"".join(step(OPERATE, "B", n) for n in (0, 1, 0)),
        step(OPERATE, "B", 0) + (command("25", back=8, lun=1) + TURNS) * 2,
        request(struct.pack("<I4B8x", 1, 1, 0, 0x40, 0), back=108, queue=2),
        step(HOLD) + write + TURNS + step(CRASH, "H", 0),
    ]
    scripts += [step(HOLD) + write + TURNS + manage(function) for function in range(8)]
    # The first command of each initiator meets a unit attention.
    ready = command("00") + command("00", queue=1) + TURNS
    for number, script in enumerate(scripts):
        yield struct.pack("<BBBH", 0, number % 2, 15, 0) + ready + script


def reservations():
    for kind, count in ((0, 1), (1, 2), (6, 2), (8, 3)):
        header = struct.pack("<B8sI20xIBBH", 7, b"RWAYRESV", 1, 5, kind, 0, count)
        names = (b"other", b"vm", b"x" * 127)[:count]
        yield header + b"".join(struct.pack("<Q128s", 9, name) for name in names)


def store():
    def change(part, offset, value, flags=0):
        return struct.pack("<BHI", 3 << 5 | flags | part, offset, value)

    only_first, unrepaired = 8, 16
    changes = [b"", change(0, 32, 8192), change(1, 56, 100), change(1, 12, 2)]
    changes += [change(1, 384 + field, 4) for field in (0, 4, 8, 16)]
    changes += [change(1, 896 + field, 0x782C3D74) for field in range(0, 96, 12)]
    changes += [change(2, field, 2, only_first) for field in (0, 4, 8, 64, 504)]
    changes += [change(part, 20, 1, only_first | unrepaired) for part in range(3)]
    for number, each in enumerate(changes):
        for mode in range(4):
            yield bytes([mode, 5 * number + mode]) + each


def call(method, /, **params):
    return {"method": method, "params": params}


NULL = call("bdev_null_create", name="a", num_blocks=8192, block_size=512)
BLK = call("vhost_create_blk_controller", ctrlr="vm", dev_name="a", cpumask="[0]", readonly=False)
POOL = [
    call("bdev_malloc_create", name="a", num_blocks=1024, block_size=4096),
    call("bdev_lvol_create_lvstore", bdev_name="a", lvs_name="p", cluster_sz=65536),
    call("bdev_lvol_create", lvs_name="p", lvol_name="v", size_in_mib=1, thin_provision=True),
]
UUID = "11111111-2222-3333-4444-555555555555"
STORIES = [
    [
        *POOL,
        call("bdev_lvol_set_labels", name="p/v", labels={"t": "a", "u": None}),
        call("bdev_lvol_set_quota", lvs_name="p", label="t=a", size_in_mib=1),
        call("bdev_lvol_set_max_overcommit", lvs_name="p", percent=150),
        *[call("bdev_lvol_snapshot", lvol_name="p/v", snapshot_name="s", lvol_uuid=UUID)] * 2,
        *[call("bdev_lvol_delete", name=UUID, missing_ok=True)] * 2,
        call("bdev_lvol_get_quotas"),
    ],
    [NULL, call("bdev_null_resize", name="a", new_size=8), call("bdev_get_bdevs", timeout=9)],
    [
        call("bdev_malloc_create", num_blocks=8, block_size=4096, uuid=UUID),
        call("bdev_get_bdevs", name=UUID),
        call("bdev_malloc_delete", name="Malloc0"),
    ],
    *(
        [
            call(f"bdev_{kind}_create", name="a", filename="disk.img", block_size=4096),
            call(f"bdev_{kind}_rescan", name="a"),
            call(f"bdev_{kind}_delete", name="a"),
        ]
        for kind in ("uring", "aio")
    ),
    [call("bdev_split_create", base_bdev="a", split_count=2, split_size_mb=1), NULL],
    [
        NULL,
        call("bdev_split_create", base_bdev="a", split_count=3, split_size_blocks=8),
        call("bdev_split_delete", base_bdev="a"),
    ],
    [
        NULL,
        call("bdev_enable_histogram", name="a", enable=True),
        call("bdev_get_histogram", name="a"),
        call("bdev_get_iostat", name="a"),
        call("bdev_reset_iostat", name="a", mode="all"),
    ],
    [
        NULL,
        call("bdev_set_qos_group", name="g", rw_mbytes_per_sec=10),
        call("bdev_set_qos_limit", name="a", rw_ios_per_sec=1000, group="g"),
        call("bdev_get_qos_groups"),
        call("bdev_delete_qos_group", name="g"),
    ],
    [
        NULL,
        BLK,
        call("vhost_controller_set_coalescing", ctrlr="vm", delay_base_us=9, iops_threshold=900),
        call("vhost_get_controllers", name="vm"),
        call("vhost_get_queues", ctrlr="vm"),
        call("vhost_move_queue", ctrlr="vm", queue=0, lcore=0),
    ],
    [NULL, BLK, call("bdev_null_delete", name="a"), call("vhost_delete_controller", ctrlr="vm")],
    [
        NULL,
        call("vhost_create_scsi_controller", ctrlr="vm", delay=True),
        call(
            "vhost_scsi_controller_add_target", ctrlr="vm", scsi_target_num=0, bdev_name="a", lun=0
        ),
        call("vhost_start_scsi_controller", ctrlr="vm"),
        call("vhost_get_controllers"),
        call("vhost_scsi_controller_remove_target", ctrlr="vm", scsi_target_num=0),
    ],
    [BLK, call("state_get_missing"), call("state_forget", name="a")],
    [
        *POOL,
        call("bdev_lvol_snapshot", lvol_name="p/v", snapshot_name="s"),
        call("bdev_lvol_clone", snapshot_name="p/s", clone_name="c"),
        call("bdev_lvol_resize", name="p/v", size_in_mib=2),
        call("bdev_lvol_rename", old_name="p/c", new_name="d"),
        call("bdev_lvol_get_lvols"),
        call("bdev_lvol_delete", name="p/s"),
    ],
    [
        *POOL,
        call("bdev_lvol_read", name="p/v", offset=0, length=512),
        call("bdev_lvol_get_extents", name="p/v", offset=0),
        call("bdev_lvol_close_lvstore", lvs_name="p"),
        call("bdev_lvol_check_lvstore", bdev_name="a"),
        call("bdev_examine", name="a", salvage=False),
        call("bdev_lvol_get_lvstores"),
    ],
    [
        *POOL,
        call("bdev_lvol_start_import", lvs_name="p", lvol_name="i", size=4096),
        call("bdev_lvol_write", name="p/i", offset=0, data="AQID"),
        call("bdev_lvol_finish_import", name="p/i"),
        call("bdev_lvol_set_read_only", name="p/i"),
        call("bdev_lvol_grow_lvstore", lvs_name="p"),
        call("bdev_lvol_rename_lvstore", old_name="p", new_name="q"),
        call("bdev_lvol_inflate", name="q/v"),
        call("bdev_lvol_decouple_parent", name="q/v"),
        call("bdev_lvol_delete_lvstore", lvs_name="q"),
    ],
    [call("vhost_set_balancer", period_ms=500), call("vhost_get_balancer")],
    [
        call("rpc_get_methods", current=True),
        call("spdk_get_version"),
        call("sock_set_default_impl", impl_name="posix"),
        call("framework_get_config", name="bdev"),
        call("framework_get_reactors"),
        call("framework_start_init"),
        call("framework_wait_init"),
        call("spdk_kill_instance", sig_name="SIGKILL"),
    ],
]


def rpc():
    for story in STORIES:
        requests = [{"jsonrpc": "2.0", "id": number} | each for number, each in enumerate(story)]
        yield "\n".join(map(json.dumps, requests)).encode()
        yield json.dumps(requests).encode()
    yield json.dumps([NULL, BLK | {"id": '"\\é'}, 1]).encode()


def config():
    for story in STORIES:
        yield json.dumps({"subsystems": [{"subsystem": "bdev", "config": story}]}).encode()
    text = json.dumps({"subsystems": [{"subsystem": "bdev", "config": [[NULL], NULL]}]}, indent=1)
    yield f"\ufeff// one\n/* two */{text}".encode()


def state():
    yield from config()
    yield b"ringway-state 3 00000000\n{}"
    null = {"kind": "null", "spec": {"name": "a", "num_blocks": 64, "block_size": 512}}
    split = {"kind": "split", "spec": {"base_bdev": "a", "split_count": 2}}
    disk = {"kind": "blk", "spec": {"ctrlr": "vm0", "dev_name": "ap1"}}
    lines = [null, split], [disk], [null | {"gone": True}]
    yield "\n".join(map(json.dumps, lines)).encode()


def message(kind, layout="", *values, fd=None):
    """A send of fuzz_messages.c. `fd` is 0 for memory, 1 for records, 2 an eventfd, 3 a socket."""
    payload = struct.pack(f"<{layout}", *values)
    data = struct.pack("<III", kind, 9, len(payload)) + payload
    return struct.pack("<BBH", fd or 0, fd is not None, len(data)) + data


def messages():
    region = (0, 1 << 17, 0, 0)
    for options, features in enumerate((0, 1 << 34, 1 << 26, 1 << 33, 1 << 33)):
        script = [message(1), message(15), message(16, "Q", 0x1B029), message(21, fd=3), message(3)]
        script += [message(2, "Q", 1 << 32 | 1 << 30 | features), message(24, "III8x", 0, 8, 0)]
        script += [message(31, "QQHH4x", 0, 0, 1, 8), message(32, "QQHH4x", 4096, 0, 1, 8, fd=1)]
        script += [message(5, "5Q", 1, *region, fd=0), message(6, "QQ", 4096, 8192, fd=1)]
        script += [message(8, "II", 0, 8), message(10, "II", 0, 0), message(13, "Q", 0, fd=2)]
        script += [message(9, "II4Q", 0, 0, 0, 4096, 8192, 0), message(12, "Q", 0, fd=2)]
        script += [message(18, "II", 0, 1), message(22, "QQQBB6x", 0, 1 << 16, 0, 3, 2)]
        script += [message(37, "5Q", 0, 1 << 20, 4096, 1 << 20, 1 << 17, fd=0)]
        script += [message(38, "5Q", 0, 1 << 20, 4096, 1 << 20, 1 << 17), message(39, "Q", 15)]
        script += [message(22, "QQQBB6x", 4096, 4096, 0, 0, 3), message(11, "II", 0, 0)]
        yield bytes([options]) + b"".join([*script, message(40), message(34)])


def nbd():
    """For fuzz_nbd.c: a byte of options, and then what a client sends."""

    def option(code, data=b""):
        return b"IHAVEOPT" + struct.pack(">II", code, len(data)) + data

    def command(kind, flags=0, length=4096):
        return struct.pack(">IHHQQI", 0x25609513, flags, kind, kind, 4096, length)

    contexts = struct.pack(">III15s", 0, 1, 15, b"base:allocation")
    modern = option(3) + option(8) + option(9, bytes(8)) + option(10, contexts)
    commands = command(1, 1, 512) + bytes(512) + command(0) + command(0, 4) + command(3, 0, 0)
    commands += command(4, 1) + command(6, 2) + command(7) + command(7, 8) + command(2)
    for options in range(4):
        for handshake in (modern + option(6, bytes(6)) + option(7, bytes(6)), option(1)):
            yield struct.pack(">BI", options, 3) + handshake + commands


def raid():
    """For fuzz_raid.c: a byte of choices, and then each leg's repairs and superblock."""
    members = b"".join(struct.pack("<16sQQ", bytes([n + 1]) * 16, 4, 5) for n in range(3))
    for choices, (level, in_sync) in enumerate([(0, 0), (1, 7), (1, 3), (1, 1)] * 2):
        legs = b""
        for slot in range(3):
            head = struct.pack("<8sIBBBB", b"RINGRAID", 1, level, 3, slot, in_sync) + b"i" * 32
            head += struct.pack("<IIQQQQ", 512, 4096 * (not level), 12288, 16384, 4096, 5)
            legs += b"\x01" + (head + b"l" * 16 + bytes(24) + members).ljust(512, b"\0")
        yield bytes([level | choices & 4]) + legs


def nvme_tcp():
    """For fuzz_nvme_tcp.c: terms, and then steps that submit, send, or bring a target's bytes."""

    def submit(kind, size):
        return struct.pack("<BBHB", 0, kind, size // 512 - 1, 3) + b"\x01"

    def bring(data):
        return struct.pack("<BH", 2, len(data)) + data

    for digests in range(4):

        def say(*args, digests=digests, **options):
            return bring(tcp.pdu(*args, digests=digests, **options))

        read, write, small = 256, 257, 258
        greeting = struct.pack("<BBBBIHBBI", 1, 0, 128, 0, 128, 0, 3 * digests, digests, 4096)
        yield b"".join(
            [
                greeting + bytes([digests, 1]),
                submit(0, 1024) + submit(1, 8192) + submit(1, 512),
                say(tcp.C2H_DATA, tcp.transfer(read, 0, 512), bytes(512), padding=4),
                say(tcp.R2T, tcp.transfer(write, 0, 8192)) + b"\x01\x01",
                say(tcp.RESPONSE, tcp.completion(write)),
                say(tcp.RESPONSE, tcp.completion(small, 6)),
                say(tcp.C2H_DATA, tcp.transfer(read, 512, 512), bytes(512), flags=12),
                submit(0, 32768) + b"\x03",
                bring(struct.pack("<BBBBI", 7, 12, 24, 24, 24 + 32768)),
                bring(tcp.transfer(512, 0, 32768)) + b"\x04\xff\x7f\x04\x00\x00",
                b"\x05" + tcp.offer(4420)[:600],
            ]
        )


SEEDS = {
    seeds.__name__: seeds
    for seeds in (
        blk,
        recovery,
        messages,
        scsi,
        reservations,
        store,
        rpc,
        config,
        state,
        nbd,
        raid,
        nvme_tcp,
    )
}
