"""Blocks and backbones that model families share, written over `instanter.ops` alone."""
