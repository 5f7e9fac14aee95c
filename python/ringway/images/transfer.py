"""The client's side of an import or an export: its job, its connections, and their threads."""

import mmap
import select
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from ringway.client import Client
from ringway.errors import RingwayError, RpcError, TransportError
from ringway.images.libnbd import Handle
from ringway.images.ranges import PIECE_BYTES
from ringway.results import Started

THREADS = 6

Work = Callable[[Handle, memoryview], None]
#: Is told the job's id once it has begun.
OnStart = Callable[[int], object]


class Transfer:
    """`handle` is the connection that keeps the job alive, and is for the creator's thread."""

    handle: Handle

    def __init__(self, client: Client, started: Started) -> None:
        self.client, self.job = client, started["job"]
        self.uuid, self.size = started["uuid"], started["size"]
        self.block_size = started["block_size"]
        self._sockets: list[socket.socket] = []
        self._handles: list[Handle] = []

    def connect(self) -> socket.socket:
        """One more connection, before its handshake. It is closed with the transfer."""
        self._sockets.append(sock := self.client.transfer_connect(self.job))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, PIECE_BYTES)
        return sock

    def open(self, contexts: tuple[str, ...] = ()) -> Handle:
        self._handles.append(handle := Handle(self.connect(), contexts))
        return handle

    def set_total(self, count: int) -> None:
        self.client.transfer_set_total(self.job, count)

    def grow(self, size: int) -> None:
        if size > self.size:
            self.client.bdev_lvol_grow_import(self.uuid, size)
            self.size = size

    def has_ended(self) -> bool:
        """Whether the daemon has hung up, as after a cancel."""
        poll = select.poll()
        for sock in self._sockets[:1]:
            poll.register(sock, select.POLLRDHUP)
        return bool(poll.poll(0))

    def check(self) -> None:
        """For long work that sends nothing."""
        if self.has_ended():
            raise RingwayError("the job has ended")

    def interrupt(self) -> None:
        """Make the threads' calls fail. The job goes on."""
        for sock in self._sockets[1:]:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for handle in self._handles:
            handle.close()
        for sock in self._sockets:
            sock.close()

    def fail(self, error: BaseException) -> None:
        """End the job. Raises the daemon's own error, if that is what has caused `error`."""
        if isinstance(error, Exception) and self.has_ended():
            self._raise_cause()
        with suppress(RingwayError):
            if isinstance(error, Exception):
                self.client.transfer_end(self.job, str(error).encode(errors="replace").decode())
            else:
                self.client.job_cancel(self.job)
            self.client.job_wait(self.job)

    def _raise_cause(self) -> None:
        try:
            self.client.job_wait(self.job)
        except RingwayError as error:
            if isinstance(error, RpcError) and error.method != "job_get_jobs":
                raise error from None
        raise TransportError("the daemon stopped during the copy; run it again when that is back")


@contextmanager
def transferring(
    client: Client, started: Started, on_start: OnStart | None, contexts: tuple[str, ...] = ()
) -> Iterator[Transfer]:
    """The job has ended, with the outcome of the block, by the time that this does."""
    transfer = Transfer(client, started)
    try:
        transfer.handle = transfer.open(contexts)
        if on_start:
            on_start(transfer.job)
        yield transfer
        client.transfer_end(transfer.job)
    except BaseException as error:
        transfer.fail(error)
        raise
    finally:
        transfer.close()
    client.job_wait(transfer.job)


def _new_buffer() -> memoryview:
    """Pages of its own suit direct I/O, best if they are huge, and cost nothing until used."""
    pages = mmap.mmap(-1, PIECE_BYTES, mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


class Pump:
    """Runs work on buffers in threads, each with a connection of its own.

    With no threads, run() does the work itself. Leaving the `with` block waits for all of it, and
    the first failure is raised there, or by take().
    """

    def __init__(self, transfer: Transfer, threads: int = THREADS, spare_buffers: int = 2) -> None:
        self._transfer = transfer
        self._has_threads, self._pool = threads > 0, ThreadPoolExecutor(threads or 1)
        self._local = threading.local()
        self._local.handle = transfer.handle
        self._failures: list[BaseException] = []
        self._free: SimpleQueue[memoryview] = SimpleQueue()
        for _ in range(threads + spare_buffers):
            self._free.put(_new_buffer())

    def __enter__(self) -> "Pump":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if not error:
                self._pool.shutdown()
                self._raise_failure()
        except BaseException as late:
            error = late
            raise
        finally:
            if error:
                self._failures.append(error)
                self._transfer.interrupt()
                self._pool.shutdown()

    def _raise_failure(self) -> None:
        if self._failures:
            raise self._failures[0]

    def take(self) -> memoryview:
        """Wait for a buffer of PIECE_BYTES, which run() takes back."""
        buffer = self._free.get()
        self._raise_failure()
        return buffer

    def run(self, buffer: memoryview, work: Work) -> None:
        if self._has_threads:
            self._pool.submit(self._run, buffer, work)
        else:
            self._run(buffer, work)

    def _run(self, buffer: memoryview, work: Work) -> None:
        try:
            if not self._failures:
                if not hasattr(self._local, "handle"):
                    self._local.handle = self._transfer.open()
                work(self._local.handle, buffer)
        except BaseException as error:
            self._failures.append(error)
        finally:
            self._free.put(buffer)
