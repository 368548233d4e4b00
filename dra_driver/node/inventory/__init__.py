"""What the node has, and how each device is doing."""

from dra_driver import released

__getattr__ = released.forward(__name__)
