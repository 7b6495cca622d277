"""Instanter: a real-time, small-batch inference engine for physical AI."""
