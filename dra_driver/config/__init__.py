"""The administrator's config file and a claim's parameters."""
