"""Who holds which device, through either API."""

from dra_driver import released

__getattr__ = released.forward(__name__)
