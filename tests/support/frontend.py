"""A vhost-user front end for any device type. It sets a device up in QEMU's order."""

import os
import select
import socket
import struct

from support.memory import USER_BASE, GuestMemory
from support.rings import PackedRing, SplitRing
from support.vhost_user import (
    NEED_REPLY,
    REPLY,
    Channel,
    Feature,
    Message,
    Protocol,
    u64,
    vring_state,
)
from support.waiting import DEADLINE, wait_until

INFLIGHT = struct.Struct("<QQHH4x")
ALL_PROTOCOL = sum(Protocol)


class Frontend:
    """A VM's end of one controller. It owns `memory`.

    Of `features` and `protocol`, it takes what the back end offers. `base` is where new rings
    stand, as after a migration. `open` does `connect` and `start`; a test may do the steps itself.
    """

    def __init__(
        self,
        path,
        features,
        *,
        protocol=ALL_PROTOCOL,
        packed=False,
        queues=1,
        ring_size=128,
        base=0,
        memory=None,
    ):
        self.path, self.packed = path, packed
        self.queues, self.ring_size = queues, ring_size
        self.features = int(features) | (Feature.RING_PACKED.value if packed else 0)
        self.protocol = int(protocol)
        self.memory = memory or GuestMemory()
        self.offered = self.offered_protocol = self.offered_queues = None
        self.channel = self.backend_channel = self.inflight = None
        self.rings = []
        self._posted = []
        for index in range(queues):
            self.new_ring(index, base=base)

    def open(self):
        self.connect()
        self.start()
        return self

    def connect(self):
        self.channel = Channel.connect(self.path)
        self.negotiate()

    def negotiate(self):
        self.offered = self.channel.ask_u64(Message.GET_FEATURES)
        assert not self.packed or self.offered & Feature.RING_PACKED, "no packed rings on offer"
        self.features &= self.offered
        self.offered_protocol = self.channel.ask_u64(Message.GET_PROTOCOL_FEATURES)
        self.protocol &= self.offered_protocol
        self.channel.send(Message.SET_PROTOCOL_FEATURES, u64(self.protocol))
        self.channel.acks = bool(self.protocol & Protocol.REPLY_ACK)
        if self.protocol & Protocol.MQ:
            self.offered_queues = self.channel.ask_u64(Message.GET_QUEUE_NUM)
        if self.protocol & Protocol.BACKEND_REQ:
            ours, theirs = socket.socketpair()
            if self.backend_channel:
                self.backend_channel.close()
            self.backend_channel = Channel(ours)
            with theirs:
                self.channel.tell(Message.SET_BACKEND_REQ_FD, fds=[theirs.fileno()])
        self.channel.tell(Message.SET_OWNER)
        # QEMU names every queue now, even those that the guest will never start.
        for index, ring in enumerate(self.rings):
            self.channel.tell(Message.SET_VRING_CALL, u64(index), [ring.call_fd])

    def start(self, queues=None, enable=True):
        """Start the first `queues` queues, or all."""
        self.channel.tell(Message.SET_FEATURES, u64(self.features))
        if self.protocol & Protocol.INFLIGHT_SHMFD:
            self.share_inflight()
        self.share_memory()
        for index in range(self.queues if queues is None else queues):
            self.start_queue(index, enable)

    def share_inflight(self):
        if not self.inflight:
            asked = INFLIGHT.pack(0, 0, self.queues, self.ring_size)
            self.channel.send(Message.GET_INFLIGHT_FD, asked)
            payload, (fd,) = self.channel.reply_to(Message.GET_INFLIGHT_FD)
            self.inflight = fd, INFLIGHT.pack(*INFLIGHT.unpack(payload.ljust(INFLIGHT.size)))
        fd, description = self.inflight
        self.channel.tell(Message.SET_INFLIGHT_FD, description, [fd])

    def read_inflight(self):
        """The bytes of the in-flight area."""
        fd, description = self.inflight
        size, offset, _, _ = INFLIGHT.unpack(description)
        return os.pread(fd, size, offset)

    def forget_inflight(self):
        """Drop the in-flight area, as QEMU does when the guest resets the device."""
        if self.inflight:
            os.close(self.inflight[0])
        self.inflight = None

    def share_memory(self):
        regions = self.memory.regions
        table = u64(len(regions)) + b"".join(
            struct.pack("<4Q", r.start, r.size, USER_BASE + r.start, r.offset) for r in regions
        )
        self.channel.tell(Message.SET_MEM_TABLE, table, [region.fd for region in regions])

    def new_ring(self, index, size=None, base=0):
        """Give a stopped queue an empty ring at new addresses."""
        layout = PackedRing if self.packed else SplitRing
        event_idx = bool(self.features & Feature.EVENT_IDX)
        ring = layout(self.memory, size or self.ring_size, event_idx, base)
        for old in self.rings[index : index + 1]:
            old.close()
        self.rings[index : index + 1] = [ring]
        self._posted[index : index + 1] = [{}]

    def ring_addresses(self, index):
        """The payload of SET_VRING_ADDR."""
        ring = self.rings[index]
        areas = (USER_BASE + at for at in (ring.descriptors, ring.device_area, ring.driver_area))
        return struct.pack("<II4Q", index, 0, *areas, 0)

    def start_queue(self, index, enable=True):
        ring, tell = self.rings[index], self.channel.tell
        tell(Message.SET_VRING_NUM, vring_state(index, ring.size))
        tell(Message.SET_VRING_BASE, vring_state(index, ring.base))
        tell(Message.SET_VRING_ADDR, self.ring_addresses(index))
        tell(Message.SET_VRING_KICK, u64(index), [ring.kick_fd])
        tell(Message.SET_VRING_CALL, u64(index), [ring.call_fd])
        # Without this feature, a ring is enabled from the start.
        if enable and self.features & Feature.PROTOCOL_FEATURES:
            self.enable_queue(index)

    def enable_queue(self, index, enabled=True):
        self.channel.tell(Message.SET_VRING_ENABLE, vring_state(index, enabled))

    def stop_queue(self, index):
        self.begin_stop(index)
        return self.finish_stop(index)

    def begin_stop(self, index):
        self.channel.send(Message.GET_VRING_BASE, vring_state(index, 0))

    def finish_stop(self, index):
        """Return the position where the back end stopped, which the next start repeats."""
        answered, base = struct.unpack("<II", self.channel.reply_to(Message.GET_VRING_BASE)[0])
        assert answered == index
        self.rings[index].base = base
        return base & 0xFFFF

    def config(self, offset, size):
        head = struct.pack("<III", offset, size, 0)
        reply = self.channel.ask(Message.GET_CONFIG, head + bytes(size))
        assert reply[:8] == head[:8]
        return reply[12:]

    def backend_request(self):
        """Wait for a message on the back-end channel, acknowledge it and return its type."""
        message, flags, _, _ = self.backend_channel.receive()
        if flags & NEED_REPLY:
            self.backend_channel.send(message, u64(0), flags=REPLY)
        return message

    def post(self, request, chain, queue=0, notify=True):
        """Make a chain available. `request.complete(length)` is called when it is reaped."""
        request.queue = queue
        self._posted[queue][self.rings[queue].post(chain)] = request
        if notify:
            self.rings[queue].notify()
        return request

    def reap(self):
        """Complete the requests that have been used, and return them in that order."""
        reaped = []
        for ring, posted in zip(self.rings, self._posted, strict=True):
            for buffer_id, length in ring.reap():
                reaped.append(posted.pop(buffer_id))
                reaped[-1].complete(length)
        return reaped

    def is_done(self, request):
        self.reap()
        return request.done

    def poll(self, request):
        """Wait for a request without touching the interrupt settings."""
        wait_until(lambda: self.is_done(request), "a request to complete")
        return request

    def wait(self, request):
        """Sleep until a request completes, as a driver does: a lost interrupt fails the test."""
        ring = self.rings[request.queue]
        events = select.poll()
        events.register(ring.call_fd, select.POLLIN)
        events.register(self.channel.socket, select.POLLRDHUP)
        while not request.done:
            ring.ask_interrupt()
            if not self.reap():
                woken = events.poll(DEADLINE * 1000)
                assert woken, "no interrupt" if self.is_done(request) else "no completion"
                assert ring.interrupts() or self.is_done(request), "the back end hung up"
        return request

    def disconnect(self):
        for channel in (self.channel, self.backend_channel):
            if channel:
                channel.close()
        self.channel = self.backend_channel = None

    def reconnect(self):
        """Carry on with the same rings and in-flight area, as QEMU does after losing a back end."""
        self.disconnect()
        for ring in self.rings:
            ring.lose_back_end()
        self.open()
        for ring in self.rings:
            ring.kick()

    def close(self):
        self.disconnect()
        self.forget_inflight()
        for ring in self.rings:
            ring.close()
        self.memory.close()
