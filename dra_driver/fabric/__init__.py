"""The fabric's topology and the probe protocol. No code here does I/O or reads a clock."""
