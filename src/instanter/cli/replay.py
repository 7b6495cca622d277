"""`instanter run --replay`: repeating a recording's calls, and how far the actions are from the recorded ones."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import instanter
from instanter.cli.console import show, table
from instanter.errors import InputError, InstanterError
from instanter.robots.recording import read_record

logger = logging.getLogger("instanter")


def replay(policy: "instanter.Policy", files: Sequence[Path]) -> list[dict[str, Any]]:
    """One result for each file, read one at a time. A record that cannot be replayed gives its error instead."""
    results: list[dict[str, Any]] = []
    for path in files:
        try:
            record = read_record(path)
            actions = policy.predict(**record.arguments)
            if actions.shape != record.actions.shape:
                raise InputError(f"recorded actions of shape {record.actions.shape}, but replayed {actions.shape}")
        except InstanterError as error:
            results.append({"record": path.name, "error": str(error)})
            continue
        difference = float(np.abs(actions - record.actions).max())
        results.append(
            {
                "record": path.name,
                "prompt": record.prompt,
                "same_weights": record.fingerprint == policy.fingerprint,
                "difference": difference if np.isfinite(difference) else None,
                "actions": actions,
            }
        )
    if others := sum(not result.get("same_weights", True) for result in results):
        logger.warning("%d of %d records were made with other weights than this checkpoint's", others, len(results))
    return results


def print_replay(results: Sequence[dict[str, Any]]) -> None:
    rows = []
    for result in results:
        if "error" not in result:
            difference = "recorded NaN" if result["difference"] is None else f"{result['difference']:.3g}"
            weights = "same" if result["same_weights"] else "other"
            rows.append([result["record"], weights, difference, result["prompt"] or ""])
    show(table(rows, ["record", "weights", "largest difference", "prompt"]))


def raise_failures(results: Sequence[dict[str, Any]]) -> None:
    if failed := [result for result in results if "error" in result]:
        first = "{record}: {error}".format(**failed[0])
        raise InputError(f"{len(failed)} of {len(results)} records could not be replayed. The first is {first}")
