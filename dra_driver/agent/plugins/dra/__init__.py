"""The DRA plugin API."""
