"""Triton and library implementations of `instanter.ops`."""
