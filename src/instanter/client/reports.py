"""What a `Controller` tells of its work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tick:
    """The facts about one action."""

    time: float
    """When it was handed over, in seconds on the controller's clock."""
    held: bool
    """There was no action to give, so this one holds the robot still."""
    seam: bool
    """It is the first since a new chunk came in, and is not the episode's first."""
    limited: bool
    """A limit changed it."""
    latency: float | None
    """If a chunk came in on this tick, the seconds from its observation to its arrival."""


@dataclass
class Counters:
    """Totals since the controller was made."""

    ticks: int = 0
    """Actions handed over, held ones included."""
    held: int = 0
    limited: int = 0
    late: int = 0
    """Ticks that were a whole period or more behind time."""
    chunks: int = 0
    """Chunks that were used."""
    dropped: int = 0
    """Chunks that came too late, or after a reset or a change of prompt."""
    failures: int = 0
    """Calls that failed and were retried."""
