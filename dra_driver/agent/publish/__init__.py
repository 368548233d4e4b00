"""Tells the cluster what the snapshot and the ledger say."""
