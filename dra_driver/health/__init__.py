"""What is wrong with a device: pure checks, with no I/O."""
