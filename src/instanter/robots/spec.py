"""What a policy takes and gives."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PolicySpec:
    """A policy's contract with its robot."""

    cameras: tuple[str, ...]
    """The frames that `predict` needs, by short name."""
    joint_names: tuple[str, ...]
    """The columns of the actions."""
    horizon: int
    """The rows of the actions."""
    state_names: tuple[str, ...]
    """The entries of the state."""
    uses_state: bool = True
    """If not, a state is accepted and may be left out."""
    unused_cameras: tuple[str, ...] = ()
    """Frames that are accepted and ignored."""
    default_prompt: str | None = None
    """Stands in for a prompt of `None`."""
