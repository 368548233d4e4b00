"""Reads and changes the Linux host's devices and their state."""
