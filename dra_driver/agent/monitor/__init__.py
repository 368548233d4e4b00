"""Keeps one snapshot of the node's devices and their conditions."""
