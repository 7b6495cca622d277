"""A WebSocket on which every wait, sending included, ends at a deadline. It has no thread, proxy or compression."""

import socket
import ssl
import time
from collections import deque
from contextlib import suppress

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.http11 import Response
from websockets.protocol import State
from websockets.uri import WebSocketURI

from instanter.errors import InputError, InstanterError

_LARGEST_REPLY = 16 << 20
_TOO_BIG = 1009


class UnavailableError(InstanterError, ConnectionError):
    """No actions came, for a reason that may pass: the server is away, slow, busy or failing."""


class Connection:
    """Deadlines are on `time.monotonic`. After any exception the connection is good only for closing."""

    def __init__(self, address: WebSocketURI, api_key: str | None, deadline: float) -> None:
        self._protocol = ClientProtocol(address, max_size=_LARGEST_REPLY)
        self._frames: deque[Frame] = deque()
        self._response: Response | None = None
        self._socket = socket.create_connection((address.host, address.port), _left(deadline))
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if address.secure:
                self._socket = ssl.create_default_context().wrap_socket(self._socket, server_hostname=address.host)
            self._shake_hands(api_key, deadline)
        except ssl.SSLCertVerificationError as error:
            raise InstanterError(f"the certificate of {address.host} is not trusted: {error.verify_message}") from error
        except BaseException:
            self._socket.close()
            raise

    def send(self, message: bytes, deadline: float) -> None:
        self._protocol.send_binary(message)
        self._flush(deadline)

    def receive(self, deadline: float) -> bytes | str:
        parts: list[Frame] = []
        while not (parts and parts[-1].fin):
            if self._frames:
                parts.append(self._frames.popleft())
            elif self._protocol.state is State.OPEN and self._protocol.parser_exc is None:
                self._flush(deadline)
                self._read(_left(deadline))
            elif (close := self._protocol.close_rcvd) and close.code == _TOO_BIG:
                raise InputError(f"the request is larger than the server accepts; send smaller frames ({close})")
            else:
                raise ConnectionError(f"the connection was closed ({close or 'no reason given'})")
        message = b"".join(part.data for part in parts)
        return message.decode(errors="replace") if parts[0].opcode is Opcode.TEXT else message

    def is_idle(self) -> bool:
        """Whether it is still open, with nothing unread that could be taken for the next reply."""
        try:
            while self._protocol.state is State.OPEN and not self._frames:
                self._read(0)
        except (BlockingIOError, ssl.SSLWantReadError):
            return True
        except OSError:
            pass
        return False

    def interrupt(self) -> None:
        """Ends another thread's wait."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Says goodbye if that takes no waiting."""
        with self._socket, suppress(OSError):
            if self._protocol.state is State.OPEN:
                self._protocol.send_close(1000)
                self._socket.settimeout(0)
                self._socket.send(b"".join(self._protocol.data_to_send()))

    def _shake_hands(self, api_key: str | None, deadline: float) -> None:
        request = self._protocol.connect()
        if api_key is not None:
            request.headers["Authorization"] = f"Api-Key {api_key}"
        self._protocol.send_request(request)
        self._flush(deadline)
        while self._response is None and self._protocol.handshake_exc is None:
            self._read(_left(deadline))
        if self._protocol.handshake_exc is None:
            return
        if self._response is None:
            raise ConnectionError(f"no WebSocket handshake ({self._protocol.handshake_exc})")
        status = self._response.status_code
        answer = f"HTTP {status} {bytes(self._response.body or b'').decode(errors='replace'):.200}".strip()
        if status in (401, 403):
            raise InputError(f"the server {'wants an' if api_key is None else 'refused the'} api_key ({answer})")
        if status == 429 or status >= 500:
            raise ConnectionError(answer)
        raise InputError(f"expected an Instanter server, found one that answers {answer}")

    def _flush(self, deadline: float) -> None:
        for data in filter(None, self._protocol.data_to_send()):
            self._socket.settimeout(_left(deadline))
            self._socket.sendall(data)

    def _read(self, seconds: float) -> None:
        self._socket.settimeout(seconds)
        if data := self._socket.recv(1 << 16):
            self._protocol.receive_data(data)
        else:
            self._protocol.receive_eof()
        for event in self._protocol.events_received():
            if isinstance(event, Response):
                self._response = event
            elif isinstance(event, Frame) and event.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                self._frames.append(event)


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds
