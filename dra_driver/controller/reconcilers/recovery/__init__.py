"""Tells a job that a NIC under it has failed, and evicts the pods that asked for that."""
