"""A WebSocket on which every wait, sending included, ends at a deadline. It has no thread, proxy or compression."""

import ipaddress
import select
import socket
import ssl
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from websockets.client import ClientProtocol
from websockets.frames import CloseCode, Opcode
from websockets.http11 import Response
from websockets.uri import WebSocketURI

from instanter.client.frames import FrameReader, clear_frame, client_frame
from instanter.errors import InputError, InstanterError

_LARGEST_REPLY = 16 << 20
_MOST_PARTS = 512
"""In one system call. Linux and macOS take 1024."""


class UnavailableError(InstanterError, ConnectionError):
    """No actions came, for a reason that may pass: the server is away, slow, busy or failing."""


class Connection:
    """Deadlines are on `time.monotonic`. After any exception the connection is good only for closing."""

    def __init__(self, address: WebSocketURI, api_key: str | None, deadline: float) -> None:
        self._reader = FrameReader(_LARGEST_REPLY, masked=False)
        self._socket = socket.create_connection((address.host, address.port), _left(deadline))
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            # Masks guard the caches between a client and a server, and on one machine there are none.
            local = ipaddress.ip_address(self._socket.getpeername()[0]).is_loopback
            self._clear = local and not address.secure and hasattr(self._socket, "sendmsg")
            if address.secure:
                self._socket = ssl.create_default_context().wrap_socket(self._socket, server_hostname=address.host)
            self._shake_hands(ClientProtocol(address), api_key, deadline)
        except ssl.SSLCertVerificationError as error:
            raise InstanterError(f"the certificate of {address.host} is not trusted: {error.verify_message}") from error
        except BaseException:
            self._socket.close()
            raise

    def send(self, parts: Sequence[bytes | memoryview], deadline: float, opcode: Opcode = Opcode.BINARY) -> None:
        pieces = self._offer(clear_frame(opcode, parts), deadline) if self._clear else client_frame(opcode, parts)
        for piece in pieces:
            self._socket.settimeout(_left(deadline))
            self._socket.sendall(piece)

    def receive(self, deadline: float, poll_s: float = 0) -> bytes | str:
        """For the first `poll_s` seconds it keeps its core awake."""
        if poll_s and hasattr(select, "poll"):
            self._poll(min(deadline, time.monotonic() + poll_s))
        while (message := self._message(deadline)) is None:
            self._read(_left(deadline))
        return message

    def is_idle(self) -> bool:
        """Whether it is still open, with nothing unread that could be taken for the next reply."""
        try:
            while self._message(time.monotonic() + 1) is None:
                self._read(0)
        except (BlockingIOError, ssl.SSLWantReadError):
            return not self._reader.unread
        except (OSError, InputError):
            pass
        return False

    def interrupt(self) -> None:
        """Ends another thread's wait."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Says goodbye if that takes no waiting."""
        with self._socket, suppress(OSError):
            self._socket.settimeout(0)
            self._socket.send(b"".join(client_frame(Opcode.CLOSE, [CloseCode.NORMAL_CLOSURE.to_bytes(2)])))

    def _shake_hands(self, protocol: ClientProtocol, api_key: str | None, deadline: float) -> None:
        request = protocol.connect()
        if api_key is not None:
            request.headers["Authorization"] = f"Api-Key {api_key}"
        self._socket.settimeout(_left(deadline))
        self._socket.sendall(request.serialize())
        responses: list[Response] = []
        while not responses and protocol.handshake_exc is None:
            self._socket.settimeout(_left(deadline))
            if byte := self._socket.recv(1):  # No more, since the first frame follows at once.
                protocol.receive_data(byte)
            else:
                protocol.receive_eof()
            responses = [event for event in protocol.events_received() if isinstance(event, Response)]
        if protocol.handshake_exc is None:
            return
        if not responses:
            raise ConnectionError(f"no WebSocket handshake ({protocol.handshake_exc})")
        status = responses[0].status_code
        answer = f"HTTP {status} {bytes(responses[0].body or b'').decode(errors='replace'):.200}".strip()
        if status in (401, 403):
            raise InputError(f"the server {'wants an' if api_key is None else 'refused the'} api_key ({answer})")
        if status == 429 or status >= 500:
            raise ConnectionError(answer)
        raise InputError(f"expected an Instanter server, found one that answers {answer}")

    def _offer(self, parts: list[bytes | memoryview], deadline: float) -> Iterator[memoryview]:
        """Sends what the system will take in one call, and gives the rest."""
        self._socket.settimeout(_left(deadline))
        sent = self._socket.sendmsg(parts[:_MOST_PARTS])
        for part in parts:
            if sent < len(part):
                yield memoryview(part)[max(sent, 0) :]
            sent -= len(part)

    def _poll(self, until: float) -> None:
        watch = select.poll()
        watch.register(self._socket, select.POLLIN)
        while not watch.poll(0) and time.monotonic() < until:  # Each look lets go of the interpreter.
            pass

    def _message(self, deadline: float) -> bytes | str | None:
        """The next message among what has been read. Pings are answered on the way."""
        while frame := self._reader.take():
            match frame:
                case Opcode.BINARY, payload:
                    return payload
                case Opcode.TEXT, payload:
                    return payload.decode(errors="replace")
                case Opcode.PING, payload:
                    self.send([payload], deadline, Opcode.PONG)
                case Opcode.CLOSE, payload:
                    code, reason = int.from_bytes(payload[:2]), payload[2:].decode(errors="replace")
                    if code == CloseCode.MESSAGE_TOO_BIG:
                        raise InputError(
                            f"the request is larger than the server accepts; send smaller frames ({reason})"
                        )
                    raise ConnectionError(f"the connection was closed ({code} {reason}".rstrip() + ")")
        return None

    def _read(self, seconds: float) -> None:
        self._socket.settimeout(seconds)
        if not (count := self._socket.recv_into(self._reader.room())):
            raise ConnectionError("the connection was closed")
        self._reader.filled(count)


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds
