"""Decides who may have a device, and is the ledger's only writer."""
