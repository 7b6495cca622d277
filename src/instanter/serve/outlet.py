"""The sending side of a connection, which any thread may use and which never blocks."""

import asyncio
import socket
import threading
from contextlib import suppress


class Outlet:
    """What the system will not take at once is sent by the event loop. Only `send` is for other threads."""

    def __init__(self, connection: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        self._socket, self._loop, self._lock = connection, loop, threading.Lock()
        self._socket.setblocking(False)
        self._unsent, self._closed = b"", False
        self._flushed = asyncio.Event()

    @property
    def backed_up(self) -> bool:
        return bool(self._unsent)

    def send(self, data: bytes) -> None:
        with self._lock:
            if self._unsent:
                self._unsent += data
            elif not self._closed and (rest := self._offer(data)):
                self._unsent = rest
                self._loop.call_soon_threadsafe(self._watch)

    async def drained(self) -> None:
        while self._unsent:
            self._flushed.clear()
            await self._flushed.wait()

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._loop.remove_writer(self._socket)
                self._socket.close()
            self._unsent, self._closed = b"", True
        self._flushed.set()

    def _offer(self, data: bytes) -> bytes:
        """What is left. After an error nothing is: the reading side sees the connection's end."""
        with suppress(OSError):
            with suppress(BlockingIOError):
                data = data[self._socket.send(data) :]
            return data
        return b""

    def _watch(self) -> None:
        if not self._closed:
            self._loop.add_writer(self._socket, self._flush)

    def _flush(self) -> None:
        with self._lock:
            self._unsent = self._offer(self._unsent)
            if not self._unsent:
                self._loop.remove_writer(self._socket)
                self._flushed.set()
