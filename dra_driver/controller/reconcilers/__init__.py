"""The loops that keep claim status, Events and addresses up to date."""
