"""A demonstration task, and a small Pi0.5 that was trained on it."""

from pathlib import Path

CHECKPOINT = Path(__file__).parent / "checkpoint"
"""The trained policy, as a LeRobot folder."""
