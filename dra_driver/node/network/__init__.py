"""A pod's interface and address on a NIC that it holds."""
