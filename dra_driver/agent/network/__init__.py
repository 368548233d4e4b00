"""A pod's interface and address."""
