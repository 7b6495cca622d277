"""Checking the fast path against the float32 model, on a user's own observations."""

from instanter.verification.chart import plot
from instanter.verification.comparison import verify
from instanter.verification.report import Report

__all__ = ["Report", "plot", "verify"]
