"""WebSocket framing (RFC 6455) for both ends, with as few copies as it allows. The handshake is the library's."""

import os
from collections.abc import Iterator, Sequence

from websockets.frames import CloseCode, Opcode

try:
    from websockets.speedups import apply_mask
except ImportError:
    from websockets.utils import apply_mask  # type: ignore[assignment]

_LEAST_ROOM, _MOST_KEPT = 1 << 16, 1 << 23
_PIECE = 1 << 17
_NO_MASK = bytes(4)
_OPCODES = {opcode.value: opcode for opcode in Opcode}


class FrameError(ConnectionError):
    def __init__(self, code: CloseCode, reason: str) -> None:
        super().__init__(reason)
        self.code = code


def _header(opcode: Opcode, length: int, mask: bytes = b"") -> bytes:
    code, width = (length, 0) if length < 126 else (126, 2) if length < 1 << 16 else (127, 8)
    return bytes((0x80 | opcode, code | 0x80 * bool(mask))) + (length.to_bytes(width) if width else b"") + mask


def server_frame(opcode: Opcode, payload: bytes) -> bytes:
    return _header(opcode, len(payload)) + payload


def clear_frame(opcode: Opcode, parts: Sequence[bytes | memoryview]) -> list[bytes | memoryview]:
    """A client's frame with a mask of zeros, which changes nothing, so that the `parts` need no copy."""
    return [_header(opcode, sum(map(len, parts)), _NO_MASK), *parts]


def client_frame(opcode: Opcode, parts: Sequence[bytes | memoryview]) -> Iterator[bytes]:
    """One masked frame of all the `parts`, in pieces, so that the server reads one while the next is being masked."""
    mask = os.urandom(4)
    held = _header(opcode, sum(map(len, parts)), mask)
    for part in parts:
        for start in range(0, len(part), _PIECE):
            piece = memoryview(part)[start : start + _PIECE]
            held += apply_mask(piece, mask)
            mask = mask[len(piece) % 4 :] + mask[: len(piece) % 4]
            if len(held) >= _PIECE:
                yield held
                held = b""
    if held:
        yield held


class FrameReader:
    """Read the socket into `room()`, say how much with `filled`, then `take` frames until there are none."""

    def __init__(self, limit: int, *, masked: bool) -> None:
        self._limit, self._masked = limit, masked
        self._buffer, self._start, self._end = memoryview(bytearray(_LEAST_ROOM)), 0, 0
        self._opcode: Opcode | None = None
        self._fragments = bytearray()

    @property
    def unread(self) -> int:
        return self._end - self._start

    def room(self) -> memoryview:
        """The buffer grows with what has arrived, never with what a header announces."""
        size, unread = len(self._buffer), self._buffer[self._start : self._end]
        if not unread and size > _MOST_KEPT:
            self._buffer = memoryview(bytearray(_LEAST_ROOM))
        if not unread or self._end == size:
            if 2 * len(unread) > size:
                self._buffer = memoryview(bytearray(2 * size))
            self._start, self._end = 0, len(unread)
            self._buffer[: self._end] = unread
        return self._buffer[self._end :]

    def filled(self, count: int) -> None:
        self._end += count

    def take(self) -> tuple[Opcode, bytes] | None:
        """A control frame, a whole message, `CONT` for a fragment that was put by, or `None` until more arrives."""
        data = self._buffer[self._start : self._end]
        if len(data) < 2:
            return None
        final, opcode, length = data[0] & 0x80, _OPCODES.get(data[0] & 0x7F), data[1] & 0x7F
        if opcode is None or bool(data[1] & 0x80) != self._masked:
            raise FrameError(CloseCode.PROTOCOL_ERROR, "a frame has an unknown kind, or the wrong masking")
        control = opcode >= Opcode.CLOSE
        if (length > 125 or not final) if control else (opcode is Opcode.CONT) == (self._opcode is None):
            raise FrameError(CloseCode.PROTOCOL_ERROR, "a frame is out of place, or too long for its kind")
        width = {126: 2, 127: 8}.get(length, 0)
        first = 2 + width + 4 * self._masked
        if len(data) < first:
            return None
        if width:
            length = int.from_bytes(data[2 : 2 + width])
        if not control and len(self._fragments) + length > self._limit:
            raise FrameError(CloseCode.MESSAGE_TOO_BIG, f"a message is over the limit of {self._limit} bytes")
        if len(data) < first + length:
            return None
        self._start += first + length
        body = data[first : first + length]
        mask = bytes(data[first - 4 : first]) if self._masked else _NO_MASK
        payload = bytes(body) if mask == _NO_MASK else apply_mask(body, mask)
        if control or (final and self._opcode is None):
            return opcode, payload
        self._fragments += payload
        self._opcode = self._opcode or opcode
        if not final:
            return Opcode.CONT, b""
        message = self._opcode, bytes(self._fragments)
        self._opcode, self._fragments = None, bytearray()
        return message
