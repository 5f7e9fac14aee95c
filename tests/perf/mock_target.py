"""A vhost-user-blk target that answers one batch on one split ring, as wrongly as it is told."""

import mmap
import os
import select
import socket
import struct
import tempfile
import threading
from contextlib import contextmanager

from support.vhost_user import HEADER, REPLY, VERSION, Feature, Message, Protocol
from support.waiting import DEADLINE

FEATURES = Feature.VERSION_1 | Feature.PROTOCOL_FEATURES | Feature.INDIRECT_DESC
SECTORS = 2048


class MockTarget:
    """`complete` maps the ids of the requests to the ids to report as used."""

    def __init__(self, status=0, complete=list, extra_at_stop=False):
        self.status = status
        self.complete = complete
        self.extra_at_stop = extra_at_stop
        self.used_count = 0
        self.fds = []
        self.kick = []

    def serve(self, listener):
        with listener.accept()[0] as connection:
            while ready := select.select([connection, *self.kick], [], [], DEADLINE)[0]:
                if connection not in ready:
                    self.kick = []
                    self.answer_batch()
                elif not self.answer_message(connection):
                    break
        for fd in self.fds:
            os.close(fd)

    def answer_message(self, connection):
        header, fds, _, _ = socket.recv_fds(connection, HEADER.size, 1)
        if not header:
            return False
        self.fds += fds
        code, _, size = HEADER.unpack(header)
        reply = self.handle(code, connection.recv(size) if size else b"", fds)
        if reply:
            connection.sendall(HEADER.pack(code, VERSION | REPLY, len(reply)) + reply)
        return True

    def handle(self, code, payload, fds):
        match code:
            case Message.GET_FEATURES:
                return struct.pack("<Q", FEATURES)
            case Message.GET_PROTOCOL_FEATURES:
                return struct.pack("<Q", Protocol.CONFIG)
            case Message.GET_CONFIG:
                return (payload[:12] + struct.pack("<Q", SECTORS)).ljust(len(payload), b"\0")
            case Message.SET_MEM_TABLE:
                self.guest_base, size, self.user_base = struct.unpack_from("<3Q", payload, 8)
                self.memory = mmap.mmap(fds[0], size)
            case Message.SET_VRING_ADDR:
                areas = struct.unpack_from("<3Q", payload, 8)
                self.descriptors, self.used, self.avail = (a - self.user_base for a in areas)
            case Message.SET_VRING_KICK:
                self.kick = fds
            case Message.GET_VRING_BASE:
                self.publish([0] if self.extra_at_stop else [])
                return payload
        return None

    def address_in(self, descriptor):
        return struct.unpack_from("<Q", self.memory, descriptor)[0] - self.guest_base

    def answer_batch(self):
        (count,) = struct.unpack_from("<H", self.memory, self.avail + 2)
        heads = struct.unpack_from(f"<{count}H", self.memory, self.avail + 4)
        for head in heads if self.status is not None else ():
            table = self.address_in(self.descriptors + 16 * head)
            self.memory[self.address_in(table + 32)] = self.status
        self.publish(self.complete(heads))

    def publish(self, ids):
        for used_id in ids:
            struct.pack_into("<II", self.memory, self.used + 4 + 8 * self.used_count, used_id, 1)
            self.used_count += 1
        self.memory[self.used + 2] = self.used_count


@contextmanager
def mock_target(**faults):
    """Yield the path of a socket that takes one connection."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(f"{folder}/mock")
        listener.listen()
        listener.settimeout(DEADLINE)
        thread = threading.Thread(target=MockTarget(**faults).serve, args=[listener])
        thread.start()
        try:
            yield f"{folder}/mock"
        finally:
            thread.join()
