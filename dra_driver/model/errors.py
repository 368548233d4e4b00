"""The failures that are shown to people."""


class Error(Exception):
    """A failure whose message names the cause and the cure, and is fit to show as it is."""


class UsageError(Error):
    """A bad flag or config."""
