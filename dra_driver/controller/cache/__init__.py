"""The controller's copy of the cluster, cut down to the fields that it uses."""

from dra_driver import released

__getattr__ = released.forward(__name__)
