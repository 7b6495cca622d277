"""The server's end of a WebSocket, which uvicorn hands over at the upgrade.

uvicorn's own protocols copy a message several times and reply only from the event loop. Together that costs a robot
about a millisecond.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, cast

from websockets.frames import CloseCode, Opcode
from websockets.http11 import Request
from websockets.server import ServerProtocol

from instanter.client.frames import FrameError, FrameReader, server_frame
from instanter.serve.outlet import Outlet
from instanter.serve.settings import Settings

PING_S = 20
_FRAMES_A_TURN = 16
"""A flood of tiny frames takes turns with everyone else."""

logger = logging.getLogger("instanter")


class Link(asyncio.BufferedProtocol):
    """Runs `converse(link)`, which must `accept` or `deny`. Only `send` is for other threads."""

    def __init__(self, converse: Callable[["Link"], Coroutine[Any, Any, None]], settings: Settings, **_: Any) -> None:
        self._converse, self._silence, self._loop = converse, settings.silence_s, asyncio.get_running_loop()
        # A message past this closes its connection. One that is less far over the limit gets an answer.
        self._reader = FrameReader(2 * settings.max_message_bytes, masked=True)
        self._handshake, self._open, self._paused = ServerProtocol(), False, False
        self._message: tuple[Opcode, bytes] | None = None
        self._arrived, self._heard = asyncio.Event(), self._loop.time()
        self._timer: asyncio.TimerHandle | None = None
        self.headers: dict[str, str] = {}
        self.gone: asyncio.Future[None] = self._loop.create_future()

    def accept(self) -> bool:
        response = self._handshake.accept(self._request)
        self._outlet.send(response.serialize())
        self._open = response.status_code == 101 and not self.gone.done()
        if self._open:
            self._timer = self._loop.call_later(min(PING_S, self._silence), self._keep_alive)
        return self._open

    def deny(self, status: int, text: str) -> None:
        self._outlet.send(self._handshake.reject(status, text).serialize())

    def send(self, message: bytes | str) -> None:
        if isinstance(message, str):
            self._outlet.send(server_frame(Opcode.TEXT, message.encode(errors="replace")))
        else:
            self._outlet.send(server_frame(Opcode.BINARY, message))

    async def receive(self) -> tuple[Opcode, bytes] | None:
        """The next message, once the peer has taken what was sent to it; or `None` if it has gone."""
        if self._outlet.backed_up:
            async with asyncio.timeout(self._silence):
                await self._outlet.drained()
        while self._message is None and not self.gone.done():
            self._arrived.clear()
            await self._arrived.wait()
        message, self._message = self._message, None
        if self._paused:
            self._loop.call_soon(self._take_frames)
        return None if self.gone.done() else message

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        try:
            self._outlet = Outlet(transport.get_extra_info("socket").dup(), self._loop)
        except OSError as error:
            logger.error("a robot was turned away: %s", error)
            self._transport.write(self._handshake.reject(503, f"busy: {error}\n").serialize())
            self._transport.close()
            self.gone.set_result(None)

    def data_received(self, data: bytes) -> None:
        """uvicorn passes on the upgrade request this way."""
        if self.gone.done():
            return
        self._handshake.receive_data(data)
        match self._handshake.events_received():
            case [Request() as request]:
                self._request = request
                self.headers = {name.lower(): value for name, value in request.headers.raw_items()}
                self._task = self._loop.create_task(self._converse(self))
                self._task.add_done_callback(lambda _: self._close(CloseCode.SERVICE_RESTART))
            case _:
                self.deny(400, "bad request: expected a WebSocket handshake\n")
                self._close(CloseCode.PROTOCOL_ERROR)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._reader.room()

    def buffer_updated(self, nbytes: int) -> None:
        self._reader.filled(nbytes)
        self._heard = self._loop.time()
        self._take_frames()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open = False
        self._close(CloseCode.ABNORMAL_CLOSURE)

    def _take_frames(self) -> None:
        """Reads on while a request runs, to answer pings and to see a robot leave, but holds one message at most."""
        for _ in range(_FRAMES_A_TURN):
            if self.gone.done():
                return
            if self._message is not None:
                # Mostly `receive` is about to take it, and pausing would be two system calls for nothing.
                if self._reader.unread:
                    self._pause(True)
                return
            try:
                frame = self._reader.take()
            except FrameError as error:
                return self._close(error.code, str(error))
            match frame:
                case None:
                    return self._pause(False)
                case Opcode.BINARY | Opcode.TEXT, _:
                    self._message = frame
                    self._arrived.set()
                case Opcode.PING, payload if not self._outlet.backed_up:
                    self._outlet.send(server_frame(Opcode.PONG, payload))
                case Opcode.CLOSE, _:
                    return self._close(CloseCode.NORMAL_CLOSURE)
        self._pause(True)
        self._loop.call_soon(self._take_frames)

    def _pause(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

    def _keep_alive(self) -> None:
        interval, now = min(PING_S, self._silence), self._loop.time()
        if self._paused:  # Its answers are waiting behind its requests.
            self._heard = now
        if now - self._heard > interval + self._silence:
            return self._close(CloseCode.INTERNAL_ERROR, "no answer to pings")
        self._outlet.send(server_frame(Opcode.PING, b""))
        self._timer = self._loop.call_later(interval, self._keep_alive)

    def _close(self, code: CloseCode, reason: str = "") -> None:
        if self.gone.done():
            return
        if self._open:
            self._outlet.send(server_frame(Opcode.CLOSE, code.to_bytes(2) + reason.encode()))
        if self._timer is not None:
            self._timer.cancel()
        self._outlet.close()
        self._transport.close()
        self.gone.set_result(None)
        self._arrived.set()
