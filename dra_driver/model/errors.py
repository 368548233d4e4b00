"""The failures that are shown to people."""


class Error(Exception):
    """Error is a failure whose message names the cause and the cure, and is fit to show."""

    retry_after: float = 0  # A retry should wait for at least this many seconds.


class UsageError(Error):
    """UsageError is a bad flag or config, for which a command exits with status 2."""
