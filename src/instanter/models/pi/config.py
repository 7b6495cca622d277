"""The sizes of a Pi0 or Pi0.5 network."""

from dataclasses import dataclass
from typing import Literal

from instanter.layers.sizes import GemmaSizes, SiglipSizes


@dataclass(frozen=True)
class PiConfig:
    """The defaults are the released Pi0.5's. `state_width` and `action_width` include padding."""

    variant: Literal["pi0", "pi05"] = "pi05"
    vision: SiglipSizes = SiglipSizes()
    language: GemmaSizes = GemmaSizes()
    expert: GemmaSizes = GemmaSizes(width=1024, hidden=4096)
    vocabulary: int = 257_152
    state_width: int = 32
    action_width: int = 32
    min_period: float = 0.004
    max_period: float = 4.0
