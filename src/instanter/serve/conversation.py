"""One robot's WebSocket: the contract first, and then one reply to each request, in order."""

import asyncio
from contextlib import suppress

from fastapi import WebSocket, WebSocketDisconnect
from fastapi.responses import PlainTextResponse
from starlette.types import Message

from instanter.client.wire import pack, unpack
from instanter.errors import InputError
from instanter.robots.spec import PolicySpec
from instanter.serve.access import check_access
from instanter.serve.pacing import Robot
from instanter.serve.refusal import Refusal
from instanter.serve.requests import Call, read_request
from instanter.serve.service import Service

_HEAVY_BYTES = 4_000_000
"""Reading more than this on the event loop would hold up other robots' replies."""


async def converse(socket: WebSocket, service: Service) -> None:
    try:
        check_access(socket.headers, service.settings.api_key)
        if service.loaded.done() and (reason := service.why_not_ready()):
            raise Refusal("not ready", reason)
        with service.connection() as robot, suppress(WebSocketDisconnect, TimeoutError):
            await socket.accept()
            await _Conversation(socket, service, robot).run()
    except Refusal as refusal:
        await socket.send_denial_response(PlainTextResponse(f"{refusal}\n", refusal.status))


class _Conversation:
    def __init__(self, socket: WebSocket, service: Service, robot: Robot) -> None:
        self._socket, self._service, self._robot = socket, service, robot
        self._gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._inbox: asyncio.Queue[Message | None] = asyncio.Queue(1)

    async def run(self) -> None:
        listener = asyncio.create_task(self._listen())
        try:
            # openpi's client can read nothing but the contract here, and waits for it as long as loading takes.
            await asyncio.wait([self._service.loaded, self._gone], return_when=asyncio.FIRST_COMPLETED)
            if self._gone.done() or self._service.why_not_ready():
                return
            await self._send(pack(self._service.contract()))
            while await self._answer(await self._inbox.get()):
                pass
        finally:
            listener.cancel()

    async def _listen(self) -> None:
        """Reads on while a request runs, so that a robot which leaves gives up its place at once."""
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            await self._inbox.put(message)
        self._gone.set_result(None)
        await self._inbox.put(None)

    async def _answer(self, message: Message | None) -> bool:
        if message is None or self._gone.done():
            return False
        try:
            if (data := message.get("bytes")) is None:
                raise InputError("expected a binary frame of msgpack, found text; JSON goes to POST /infer")
            self._service.check_size(len(data))
            reply = await self._service.answer(data, _read, self._robot, self._gone, heavy=len(data) > _HEAVY_BYTES)
            if reply is None:
                return False
            frame: bytes | str = pack(reply)
        except Exception as error:
            frame = str(self._service.refuse(error))
            await asyncio.sleep(0)  # A flood of bad requests takes turns with everyone else.
        await self._send(frame)
        return True

    async def _send(self, frame: bytes | str) -> None:
        async with asyncio.timeout(self._service.settings.silence_s):
            await (self._socket.send_text(frame) if isinstance(frame, str) else self._socket.send_bytes(frame))


def _read(data: bytes, spec: PolicySpec) -> Call:
    return read_request(unpack(data), spec)
