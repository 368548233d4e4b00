"""Seeded faults against the real agent, under load through both APIs."""
