"""An NVMe/TCP target that checks its host strictly, and misbehaves on request."""

import socket
import struct
import threading
import traceback
import uuid
from collections import namedtuple
from contextlib import suppress

from lvol.reader import crc32c

NQN = "nqn.2026-01.test:disks"
DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"
IC_RESPONSE, TERMINATE, COMMAND, RESPONSE, H2C_DATA, C2H_DATA, R2T = 1, 3, 4, 5, 6, 7, 9
HEADER_DIGEST, DATA_DIGEST, LAST, SUCCESS = 1, 2, 4, 8
FLUSH, WRITE, READ, WRITE_ZEROES, DISCARD = 0, 1, 2, 8, 9
GET_LOG, IDENTIFY, SET_FEATURES, AWAIT_EVENT, KEEP_ALIVE, FABRICS = 2, 6, 9, 0xC, 0x18, 0x7F
FINAL = 0x4000
BLOCK = 512

Command = namedtuple("Command", "opcode flags id nsid address length sgl d10 d11 d12 d13")
_COMMAND = struct.Struct("<BBHI16xQI3xB4I8x")


def digest(data):
    return struct.pack("<I", crc32c(data))


def pdu(kind, specific, data=b"", *, flags=0, digests=0, padding=0):
    flags |= digests if data else digests & HEADER_DIGEST
    length = 8 + len(specific)
    start = length + 4 * (flags & HEADER_DIGEST) + padding
    tail = data + digest(data) if flags & DATA_DIGEST else data
    header = struct.pack("<BBBBI", kind, flags, length, start if data else 0, start + len(tail))
    header += specific
    return header + (digest(header) if flags & HEADER_DIGEST else b"") + bytes(padding) + tail


def completion(command_id, status=0, result=0):
    return struct.pack("<Q4xHH", result, command_id, status << 1)


def transfer(command_id, offset, length, tag=0):
    return struct.pack("<HHII4x", command_id, tag, offset, length)


def page(size, fields):
    """`fields` has bytes, or a format with its values, by offset."""
    result = bytearray(size)
    for offset, value in fields.items():
        packed = value if isinstance(value, bytes) else struct.pack("<" + value[0], *value[1:])
        result[offset : offset + len(packed)] = packed
    return bytes(result)


def offer(port, nqn=NQN, address="127.0.0.1", transport=3, kind=2, requirements=0):
    """An entry of the discovery log."""
    texts = {32: str(port).encode().ljust(32), 256: nqn.encode(), 512: address.encode().ljust(256)}
    return page(1024, {0: bytes([transport, 1, kind, requirements])} | texts)


class Namespace:
    def __init__(self, size=4 << 20, *, named=True):
        self.data = bytearray(size)
        self.uuid = uuid.uuid4().bytes if named else bytes(16)


class Connection:
    def __init__(self, target, sock):
        self.target, self.sock = target, sock
        self.digests, self.queue, self.nqn, self.event, self.state = 0, None, None, None, 0
        self._writes = {}
        self._sending = threading.Lock()

    def send_raw(self, data):
        with self._sending:
            self.sock.sendall(data)

    def send(self, *args, **options):
        self.send_raw(pdu(*args, digests=self.digests, **options))

    def respond(self, command, status=0, result=0):
        self.send(RESPONSE, completion(command.id, status, result))

    def respond_with(self, command, data):
        assert len(data) == command.length
        step, target = self.target.pdu_bytes, self.target
        for at in range(0, len(data), step):
            part = bytes(data[at : at + step])
            flags = (LAST | SUCCESS * target.omits_responses) * (at + step >= len(data))
            header = transfer(command.id, at, len(part))
            self.send(C2H_DATA, header, part, flags=flags, padding=target.padding)
        if not target.omits_responses:
            self.respond(command)

    def hang_up(self):
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def _take(self, count):
        self.target.awake.wait()
        data = self.sock.recv(count, socket.MSG_WAITALL) if count else b""
        self.target.awake.wait()
        if len(data) < count:
            raise ConnectionResetError
        return data

    def _receive(self):
        header = self._take(8)
        kind, flags, length, start, total = struct.unpack("<BBBBI", header)
        rest = self._take(total - 8)
        header, end = header + rest[: length - 8], length + 4 * (self.digests & HEADER_DIGEST)
        assert flags & 3 == self.digests & (3 if start else HEADER_DIGEST)
        assert rest[length - 8 : end - 8] == digest(header)[: end - length]
        if not start:
            assert total == end
            return kind, flags, header[8:], b""
        assert start == end + -end % self.target.alignment
        data = rest[start - 8 :]
        if flags & DATA_DIGEST:
            data, given = data[:-4], data[-4:]
            assert given == digest(data)
        return kind, flags, header[8:], data

    def serve(self):
        try:
            kind, _, greeting, _ = self._receive()
            assert (kind, len(greeting)) == (0, 120)
            digests, target = greeting[3] & self.target.digests, self.target
            terms = struct.pack(
                "<HBBI112x", 0, target.alignment // 4 - 1, digests, target.pdu_bytes
            )
            self.send(IC_RESPONSE, terms)
            self.digests = digests
            while True:
                self._step(*self._receive())
        except OSError:
            pass
        except Exception:
            self.target.complaints.append(traceback.format_exc())
        finally:
            self.target.connections.remove(self)
            self.sock.close()

    def ask(self, command, data):
        wanted = min(command.length - len(data), self.target.r2t_bytes)
        self._writes[command.id] = command, data, len(data) + wanted
        self.send(R2T, transfer(command.id, len(data), wanted, tag=command.id ^ 0x55))

    def _step(self, kind, flags, header, data):
        if kind == H2C_DATA:
            number, tag, offset, length = struct.unpack("<HHII4x", header)
            command, whole, goal = self._writes[number]
            assert (tag, offset, length) == (number ^ 0x55, len(whole), len(data))
            whole += data
            assert length <= self.target.pdu_bytes
            assert len(whole) <= goal
            assert bool(flags & LAST) == (len(whole) == goal)
            if len(whole) == command.length:
                self._run(command, bytes(whole))
            elif len(whole) == goal:
                self.ask(command, whole)
            return
        assert kind == COMMAND
        command = Command(*_COMMAND.unpack(header))
        assert (command.flags, command.address, command.sgl) == (0x40, 0, 1 if data else 0x5A)
        assert len(data) in (0, command.length)
        assert len(data) <= (self.target.capsule_bytes if self.queue else 8192)
        if self.queue and self.target.on_capsule(self, command):
            return
        if self.queue and command.opcode & 1 and command.length > len(data):
            self.ask(command, bytearray())
        else:
            self._run(command, data)

    def _run(self, command, data):
        if command.opcode == FABRICS:
            self._run_fabrics(command, data)
        elif not self.queue:
            self._run_admin(command)
        else:
            self.target.commands.append(command)
            if not self.target.on_command(self, command, data):
                self.execute(command, data)

    def execute(self, command, data):
        if command.opcode == READ:
            self.respond_with(command, self.target.apply(command, data))
        else:
            self.target.apply(command, data)
            self.respond(command)

    def _run_fabrics(self, command, data):
        if command.nsid == 1:
            self.queue, self.nqn = command.d10 >> 16, data[256:512].rstrip(b"\0").decode()
            self.target.hosts.add(data[512:768].rstrip(b"\0").decode())
            assert data[16:18] == (b"\7\0" if self.queue else b"\xff\xff")
            assert command.d11 < (self.target.entries if self.queue else 32)
            known = self.nqn in (self.target.nqn, DISCOVERY_NQN)
            self.respond(command, *(self.target.connect_answer if known else (FINAL | 0x182, 0)))
        elif command.nsid == 0:
            self.state = command.d12 & 1 | (command.d12 >> 14 & 1) << 3
            self.respond(command)
        else:
            self.respond(command, 0, self.state if command.d11 else self.target.entries - 1)

    def _run_admin(self, command):
        selector = command.d10 & 0xFF
        if command.opcode == IDENTIFY:
            self.respond_with(command, self.target.identify(selector, command.nsid))
        elif command.opcode == GET_LOG:
            log = self.target.log(selector)[command.d12 :].ljust(command.length, b"\0")
            self.respond_with(command, log[: command.length])
        elif command.opcode == AWAIT_EVENT:
            self.event = command
        else:
            self.target.keep_alives += command.opcode == KEEP_ALIVE
            sets_queues = (command.opcode, selector) == (SET_FEATURES, 7)
            self.respond(command, 0, (self.target.queues - 1) * 0x10001 * sets_queues)


class Target:
    """Keywords replace the attributes below. Two targets on the same namespaces are two paths."""

    nqn, serial, host = NQN, "MOCK1", "127.0.0.1"
    entries, queues, capsule_bytes, pdu_bytes, r2t_bytes = 64, 64, 4096, 1 << 17, 1 << 20
    alignment, padding, digests, omits_responses = 4, 0, 3, False
    optional_commands, transfer_shift, quiesce_ms, keep_alive_step = 0xC, 0, 1, 1
    connect_answer, offers = (0, 7), ()

    def __init__(self, namespaces=None, **settings):
        assert all(hasattr(self, name) for name in settings)
        vars(self).update(settings)
        self.namespaces = {1: Namespace()} if namespaces is None else namespaces
        self.connections, self.commands, self.complaints, self.hosts = [], [], [], set()
        self.keep_alives = self.port = 0
        self.awake = threading.Event()
        self.awake.set()
        self.behave()
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        self._listener = socket.create_server((self.host, 0), family=family)
        self.port = self._listener.getsockname()[1]
        self._is_up = True
        threading.Thread(target=self._accept, daemon=True).start()

    def behave(self):
        """These hooks see an I/O command before and after its data. True means: dealt with."""
        self.on_capsule = self.on_command = lambda *_: False

    def _accept(self):
        with suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                if not self._is_up:
                    sock.close()
                    continue
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.connections.append(connection := Connection(self, sock))
                threading.Thread(target=connection.serve, daemon=True).start()

    def hang_up(self):
        for connection in self.connections.copy():
            connection.hang_up()

    def down(self):
        """It keeps its port, so that no other test gets that."""
        self._is_up = False
        self.hang_up()

    def up(self):
        self._is_up = True

    def close(self):
        self.down()
        self.awake.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        assert not self.complaints, self.complaints[0]

    def announce_namespaces(self):
        (admin,) = [each for each in self.connections if each.event]
        event, admin.event = admin.event, None
        admin.respond(event, 0, 4 << 16 | 2)

    def apply(self, command, data):
        """Carry a command out, and return what it reads."""
        if command.opcode == FLUSH:
            return None
        content = self.namespaces[command.nsid].data
        first, blocks = command.d11 << 32 | command.d10, (command.d12 & 0xFFFF) + 1
        if command.opcode == DISCARD:
            blocks, first = struct.unpack("<4xIQ", data)
        place = slice(first * BLOCK, (first + blocks) * BLOCK)
        assert place.stop <= len(content)
        assert not self.transfer_shift or command.length <= 4096 << self.transfer_shift
        if command.opcode == READ:
            return content[place]
        assert command.opcode != WRITE or len(data) == blocks * BLOCK
        content[place] = data if command.opcode == WRITE else bytes(blocks * BLOCK)
        return None

    def identify(self, kind, nsid):
        namespace = self.namespaces.get(nsid)
        if kind == 1:
            fields = {
                4: self.serial.encode().ljust(20) + b"Mock".ljust(40) + b"1".ljust(8),
                77: ("BHI", self.transfer_shift, 7, 0x10300),
                92: ("I", 1 << 8),
                320: ("H", self.keep_alive_step),
                386: ("H", self.quiesce_ms),
                516: ("IH3xB", 1024, self.optional_commands, 1),
                1792: ("I", 4 + self.capsule_bytes // 16),
            }
        elif kind == 2:
            fields = {4 * at: ("I", each) for at, each in enumerate(sorted(self.namespaces))}
        elif kind == 0 and namespace:
            fields = {0: ("Q", len(namespace.data) // BLOCK), 104: namespace.uuid, 130: b"\x09"}
        else:
            fields = {}
        return page(4096, fields)

    def log(self, number):
        if number == 0x70:
            return page(1024, {8: ("Q", len(self.offers))}) + b"".join(self.offers)
        return page(512, {1: ("H", 273 + 41)}) if number == 2 else b""

    @property
    def path(self):
        return {"traddr": self.host, "trsvcid": str(self.port)}

    @property
    def params(self):
        """For bdev_nvme_attach_controller."""
        return self.path | {"trtype": "tcp", "subnqn": self.nqn}
