"""The fabric's map, the probe protocol and its verdicts. Nothing here does I/O or reads a clock."""
