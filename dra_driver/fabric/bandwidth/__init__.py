"""Bandwidth tests between idle NICs: who is tested with whom, and what the rates mean."""
