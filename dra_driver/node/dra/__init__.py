"""The DRA API: publishing ResourceSlices, preparing claims and writing their status."""

from dra_driver import released

__getattr__ = released.forward(__name__)
