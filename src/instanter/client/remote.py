"""`RemotePolicy`: a served policy, called like a local one."""

import math
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, Self

import numpy as np
from websockets.exceptions import InvalidURI
from websockets.uri import WebSocketURI, parse_uri

from instanter.client.checks import frames_of, positive
from instanter.client.connection import Connection, UnavailableError
from instanter.client.contract import breaches, spec_from
from instanter.client.wire import PROTOCOL, pack_parts, unpack
from instanter.errors import InputError, InstanterError
from instanter.robots.arrays import as_array
from instanter.robots.guidance import Guidance
from instanter.robots.spec import PolicySpec


def connect(url: str, *, api_key: str | None = None, timeout: float = 10.0, poll_ms: float = 0) -> "RemotePolicy":
    """Connects to `instanter serve` at a URL such as `ws://localhost:8000`.

    It waits up to `timeout` seconds for the server to be up and ready. Each later call may take as long.
    A call spends a core on polling for its reply, for up to `poll_ms`, before it sleeps.
    """
    return RemotePolicy(url, api_key, timeout, poll_ms)


class RemotePolicy:
    """Made by `connect`. Threads may share one; their calls take turns. A call reconnects if it has to."""

    def __init__(self, url: str, api_key: str | None, timeout: float, poll_ms: float) -> None:
        if api_key is not None and not (isinstance(api_key, str) and api_key.isascii() and api_key.isprintable()):
            raise InputError("api_key: expected one line of ASCII text")
        self._address, self._api_key, self._timeout = _address(url), api_key, positive(timeout, "timeout")
        if isinstance(poll_ms, bool) or not isinstance(poll_ms, int | float) or not poll_ms >= 0:
            raise InputError(f"poll_ms: expected a number from 0 up, found {poll_ms!r:.40}")
        self._poll_s = poll_ms / 1e3
        self._name = f"the server at {self._address.host}:{self._address.port}"
        self._lock, self._closed, self._calls = threading.Lock(), False, 0
        self._connection: Connection | None = None
        self._spec: PolicySpec | None = None
        self._fingerprint, self._largest = "", math.inf
        deadline = time.monotonic() + self._timeout
        while self._connection is None:
            try:
                with self._exchange(max(deadline - time.monotonic(), min(self._timeout, 0.1))):
                    pass
            except UnavailableError:
                if time.monotonic() + 0.1 >= deadline:
                    raise
                time.sleep(0.1)

    @property
    def spec(self) -> PolicySpec:
        """The cameras, joint names and horizon. A server that comes back with others is refused."""
        assert self._spec is not None
        return self._spec

    @property
    def fingerprint(self) -> str:
        """The hash of the weights that answered last."""
        return self._fingerprint

    def predict(
        self,
        images: Mapping[str, Any],
        prompt: str | None = None,
        state: Any = None,
        *,
        noise: Any = None,
        seed: int | None = None,
        guidance: Guidance | None = None,
        timeout: float | None = None,
        deadline_ms: float | None = None,
    ) -> np.ndarray:
        """As `Policy.predict`. Raises `UnavailableError` where a later call may succeed.

        `timeout` replaces the connection's. `deadline_ms` tells a shared server how soon the actions are needed.
        """
        request = {
            "images": frames_of(images),
            "prompt": prompt,
            "state": None if state is None else as_array(state, "state"),
            "noise": None if noise is None else _noise_fields(noise),
            "seed": seed,
            "guidance": None if guidance is None else _guidance_fields(guidance),
            "deadline_ms": deadline_ms,
        }
        request = {key: value for key, value in request.items() if value is not None}
        with self._exchange(self._timeout if timeout is None else positive(timeout, "timeout")) as (link, deadline):
            self._calls += 1
            parts = pack_parts({**request, "id": self._calls})
            # The server would cut it off in mid-send, which looks like a fault worth retrying.
            if (size := sum(map(len, parts))) > self._largest:
                raise InputError(f"the request has {size} bytes, and {self._name} takes {self._largest}")
            link.send(parts, deadline)
            reply = link.receive(deadline, self._poll_s)
            if isinstance(reply, bytes):
                return self._actions(reply)
        raise self._refusal(reply)

    def close(self) -> None:
        """Also ends a call that another thread is waiting in."""
        self._closed = True
        if self._lock.locked() and (connection := self._connection) is not None:
            connection.interrupt()
        with self._lock:
            self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _exchange(self, seconds: float) -> Iterator[tuple[Connection, float]]:
        """Sole use of an open connection. Any exception closes it, so an unread reply can never meet a later call."""
        deadline = time.monotonic() + seconds
        if not self._lock.acquire(timeout=seconds):
            raise UnavailableError(f"another thread's call to {self._name} took more than {seconds:.3g} s")
        try:
            if self._closed:
                raise InputError(f"the connection to {self._name} has been closed")
            if self._connection is None or not self._connection.is_idle():
                self._disconnect()
                self._connection = Connection(self._address, self._api_key, deadline)
                self._greet(self._connection.receive(deadline))
            yield self._connection, deadline
        except BaseException as error:
            self._disconnect()
            if isinstance(error, OSError) and not isinstance(error, InstanterError):
                # As text, since a local that held the error would keep the connection's buffer alive in a cycle.
                reason = f"no answer within {seconds:.3g} s" if isinstance(error, TimeoutError) else str(error)
                raise UnavailableError(f"{self._name} is unavailable: {reason}") from error
            raise
        finally:
            self._lock.release()

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _greet(self, message: bytes | str) -> None:
        if isinstance(message, str):
            raise self._refusal(message)
        greeting = self._unpacked(message)
        if greeting.get("protocol") != PROTOCOL:
            found = greeting.get("protocol")
            raise InstanterError(f"expected Instanter's protocol {PROTOCOL} from {self._name}, found {found!r:.40}")
        try:
            spec = spec_from(greeting["spec"])
            self._largest = greeting.get("limits", {}).get("max_message_bytes", math.inf)
        except (AttributeError, KeyError, TypeError) as error:
            raise InstanterError(f"{self._name} did not describe its policy: {error!r}") from error
        if self._spec is not None and (changes := _changes(self._spec, spec)):
            raise InstanterError(f"{self._name} came back with another kind of policy: {'; '.join(changes)}")
        self._spec, self._fingerprint = self._spec or spec, greeting.get("fingerprint", "")

    def _actions(self, message: bytes) -> np.ndarray:
        reply = self._unpacked(message)
        if reply.get("id") != self._calls:
            raise UnavailableError(f"{self._name} answered request {reply.get('id')!r:.40}, not {self._calls}")
        actions, shape = reply.get("actions"), (self.spec.horizon, len(self.spec.joint_names))
        if not (isinstance(actions, np.ndarray) and actions.dtype.kind == "f" and actions.shape == shape):
            raise InstanterError(f"expected actions {list(shape)} from {self._name}, found {actions!r:.80}")
        if not np.isfinite(actions).all():
            raise InstanterError(f"{self._name} sent actions that are NaN or infinite")
        self._fingerprint = reply.get("fingerprint", self._fingerprint)
        return actions.astype(np.float32)

    def _unpacked(self, message: bytes) -> dict[str, Any]:
        try:
            content = unpack(message)
        except ValueError as error:
            raise InstanterError(f"{self._name} sent a message that cannot be read: {error}") from error
        if not isinstance(content, dict):
            raise InstanterError(f"expected a map from {self._name}, found {type(content).__name__}")
        return content

    def _refusal(self, text: str) -> InstanterError:
        kind, _, message = text.partition(": ")
        if kind == "bad request":
            return InputError(message)
        passing = kind in ("busy", "not ready", "server error")
        return (UnavailableError if passing else InstanterError)(f"{self._name} said {text}")


def _address(url: str) -> WebSocketURI:
    try:
        address = parse_uri("ws" + url.removeprefix("http") if url.startswith(("http://", "https://")) else url)
    except (AttributeError, InvalidURI, ValueError) as error:
        raise InputError(f"expected a URL such as ws://localhost:8000, found {url!r:.80}") from error
    return address


def _noise_fields(noise: Any) -> Any:
    """A world model's may come in named parts."""
    if isinstance(noise, Mapping):
        return {str(name): as_array(part, f"noise {name!r}") for name, part in noise.items()}
    return as_array(noise, "noise")


def _guidance_fields(guidance: Guidance) -> dict[str, Any]:
    if not isinstance(guidance, Guidance):
        raise InputError(f"guidance: expected an instanter.Guidance, found {type(guidance).__name__}")
    return {field.name: getattr(guidance, field.name) for field in fields(guidance)}


def _changes(old: PolicySpec, new: PolicySpec) -> list[str]:
    return [f"expected {name} {before}, found {after}" for name, before, after in breaches(old, new)]
