"""Choosing a site's implementation: by the GPU's tuning table if it names the site, else the first that accepts."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from instanter.errors import HardwareError
from instanter.kernels.attend_triton import TritonAttend
from instanter.kernels.implementation import Implementation, Tiling
from instanter.kernels.project_cublas import CublasProject
from instanter.kernels.project_triton import TritonProject
from instanter.kernels.sites import AttendSite, ProjectSite, Site
from instanter.kernels.target import Target

IMPLEMENTATIONS: dict[type, tuple[Implementation[Any], ...]] = {
    ProjectSite: (CublasProject(), TritonProject()),
    AttendSite: (TritonAttend(),),
}
TABLE_VERSION = 1
TABLES = Path(__file__).parent / "tables"

Table = dict[str, tuple[str, Tiling]]
"""For a site's key, the implementation's name and its tiling."""


@dataclass(frozen=True)
class Choice:
    implementation: Implementation[Any] | None
    """`None` if all declined, so that the op's plain meaning runs."""
    tiling: Tiling = field(default_factory=dict)
    declined: dict[str, str] = field(default_factory=dict)


def choose(site: Site, target: Target, table: Table) -> Choice:
    refusal = "it has no backward pass" if site.differentiated else None
    reasons = {each: refusal or each.declines(site, target) for each in IMPLEMENTATIONS[type(site)]}
    declined = {each.name: reason for each, reason in reasons.items() if reason is not None}
    willing = {each.name: each for each, reason in reasons.items() if reason is None}
    name, tiling = table.get(site.key, ("", {}))
    if name in willing:
        return Choice(willing[name], tiling, declined)
    for first in willing.values():
        return Choice(first, first.default(site, target), declined)
    return Choice(None, declined=declined)


def read_table(path: Path) -> Table:
    stored = json.loads(path.read_text())
    if stored.get("version") != TABLE_VERSION:
        raise HardwareError(f"{path}: expected tuning table version {TABLE_VERSION}, found {stored.get('version')}")
    return {key: (name, tiling) for key, (name, tiling) in stored["sites"].items()}


def write_table(path: Path, table: Table) -> None:
    lines = ",\n".join(f"    {json.dumps(key)}: {json.dumps(entry)}" for key, entry in sorted(table.items()))
    path.write_text(f'{{\n  "version": {TABLE_VERSION},\n  "sites": {{\n{lines}\n  }}\n}}\n')


def shipped_table(arch: str) -> Table:
    path = TABLES / f"{arch}.json"
    return read_table(path) if path.exists() else {}
