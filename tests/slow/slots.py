"""Lets libblkio connect. It insists on adding memory a region at a time, which Ringway lacks.

The relay turns those messages into whole memory tables, and passes on all others. Rings, requests
and notifications do not go through it.
"""

import os
import socketserver
import threading
from contextlib import closing, contextmanager, suppress

from support.vhost_user import NEED_REPLY, REPLY, Channel, Message, RefusedError, u64

MEMORY_SLOTS = 1 << 15
GET_MAX_MEM_SLOTS, ADD_MEM_REG, REM_MEM_REG = 36, 37, 38
REGIONS_MAX = 8
QUESTIONS = (Message.GET_FEATURES, Message.GET_QUEUE_NUM, Message.GET_CONFIG)


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        client = Channel(self.request)
        self.regions = {}
        with closing(Channel.connect(self.server.target)) as self.daemon, suppress(RefusedError):
            while True:
                message, flags, payload, fds = client.receive()
                answer = self.relay(message, flags, payload, fds)
                if answer is not None:
                    client.send(message, answer, flags=REPLY)
                for fd in fds:
                    os.close(fd)

    def finish(self):
        for _, fd in self.regions.values():
            os.close(fd)

    def relay(self, message, flags, payload, fds):
        if message == Message.GET_PROTOCOL_FEATURES:
            return u64(self.daemon.ask_u64(message) | MEMORY_SLOTS)
        if message == GET_MAX_MEM_SLOTS:
            return u64(REGIONS_MAX)
        if message == Message.SET_PROTOCOL_FEATURES:
            payload = u64(int.from_bytes(payload, "little") & ~MEMORY_SLOTS)
        elif message in (ADD_MEM_REG, REM_MEM_REG):
            region, address = payload[8:], payload[8:16]
            if message == ADD_MEM_REG:
                self.regions[address] = (region, os.dup(fds[0]))
            else:
                os.close(self.regions.pop(address)[1])
            table, fds = zip(*self.regions.values(), strict=True)
            message, payload = Message.SET_MEM_TABLE, u64(len(table)) + b"".join(table)
        self.daemon.send(message, payload, fds, flags & NEED_REPLY)
        if flags & NEED_REPLY or message in QUESTIONS:
            return self.daemon.reply_to(message)[0]
        return None


@contextmanager
def relay_to(target, path):
    with socketserver.UnixStreamServer(str(path), Relay) as server:
        server.target = target
        thread = threading.Thread(target=server.serve_forever, args=[0.05])
        thread.start()
        try:
            yield path
        finally:
            server.shutdown()
            thread.join()
            path.unlink()
