"""The device-plugin API, which serves extended resources such as nvidia.com/rdma0."""

from dra_driver import released

__getattr__ = released.forward(__name__)
