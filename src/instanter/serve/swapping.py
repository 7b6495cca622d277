"""Replacing the policy while robots are using it."""

from __future__ import annotations

import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict
from typing import TYPE_CHECKING

from instanter.errors import CheckpointError, InstanterError
from instanter.robots.spec import PolicySpec
from instanter.serve.refusal import Refusal
from instanter.serve.service import Service

if TYPE_CHECKING:
    from instanter.runtime.policy import Policy

_LAST_REQUESTS_S = 2.0
"""How long the old policy's last requests get before its memory is collected."""

logger = logging.getLogger("instanter")


class Swapper:
    """`checkpoint` is the one being served, where that is known."""

    def __init__(self, service: Service, load: Callable[[str], Policy] | None, checkpoint: str | None) -> None:
        self._service, self._load, self._checkpoint = service, load, checkpoint
        self._busy = threading.Lock()

    @property
    def busy(self) -> bool:
        return self._busy.locked()

    def start(self, checkpoint: str | None = None) -> Future[str]:
        """Load `checkpoint`, or the current one again. The result is the new fingerprint, or a `Refusal`."""
        self._service.ready_policy()
        checkpoint = checkpoint or self._checkpoint
        if self._load is None or checkpoint is None:
            lack = "was started with no way to load one" if self._load is None else "needs to be told which"
            raise Refusal("bad request", f"a swap loads a checkpoint, and this server {lack}")
        if not self._busy.acquire(blocking=False):
            raise Refusal("busy", "another swap is under way", 409)
        done: Future[str] = Future()
        done.set_running_or_notify_cancel()
        threading.Thread(target=self._swap, args=(checkpoint, done), name="instanter-swap", daemon=True).start()
        return done

    def _swap(self, checkpoint: str, done: Future[str]) -> None:
        logger.info("loading %s to swap it in", checkpoint)
        fingerprint, refusal = "", None
        try:
            old, fingerprint = self._switch(checkpoint)
        except Exception as error:
            foreseen = isinstance(error, InstanterError)
            # As text, since a log record that held the error would hold the half-loaded model too.
            logger.error("the swap failed, and the old policy stays: %s", str(error), exc_info=not foreseen)
            cause = str(error) if foreseen else "the server's log has the cause"
            kind = "bad request" if foreseen else "server error"
            refusal = Refusal(kind, f"the swap failed, and the old policy stays: {cause}")  # type: ignore[arg-type]
        else:
            logger.info("now serving %s, with the fingerprint %s", checkpoint, fingerprint)
            limit = time.monotonic() + _LAST_REQUESTS_S
            while old() is not None and time.monotonic() < limit:
                time.sleep(0.01)
        try:
            _release_memory()
        finally:
            self._service.metrics.swaps["failed" if refusal else "ok"].inc()
            self._busy.release()
            done.set_exception(refusal) if refusal else done.set_result(fingerprint)

    def _switch(self, checkpoint: str) -> tuple[weakref.ref[Policy], str]:
        old = self._service.policy
        assert old is not None and self._load is not None
        new = self._load(checkpoint)
        _check_same_contract(old.spec, new.spec)
        self._service.install(new)
        self._checkpoint = checkpoint
        return weakref.ref(old), new.fingerprint


def _check_same_contract(old: PolicySpec, new: PolicySpec) -> None:
    """Robots read the contract once, as they connect. Frames go by name, so only their order is free to change."""
    before, after = (
        asdict(spec) | {"cameras": sorted(spec.cameras), "unused_cameras": sorted(spec.unused_cameras)}
        for spec in (old, new)
    )
    if changes := [f"{key} is {after[key]}, not {value}" for key, value in before.items() if after[key] != value]:
        raise CheckpointError(f"it would break the contract that robots connected under: {'; '.join(changes)}")


def _release_memory() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()
