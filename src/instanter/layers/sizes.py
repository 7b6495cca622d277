"""The sizes of the shared backbones. No torch, so that processing code can name them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SiglipSizes:
    """The defaults are So400m/14 at 224 pixels."""

    width: int = 1152
    depth: int = 27
    heads: int = 16
    hidden: int = 4304
    patch: int = 14
    image: int = 224

    @property
    def tokens(self) -> int:
        """Tokens for one picture."""
        return (self.image // self.patch) ** 2


@dataclass(frozen=True)
class GemmaSizes:
    """The defaults are Gemma 2B."""

    width: int = 2048
    depth: int = 18
    hidden: int = 16384
    heads: int = 8
    key_heads: int = 1
    head_size: int = 256
    rope_base: float = 10_000.0
