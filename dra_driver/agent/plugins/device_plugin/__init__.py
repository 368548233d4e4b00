"""The device-plugin API."""
