"""A Kubernetes driver that gives pods RDMA NICs."""

from dra_driver import released

__version__ = "0.1.0"

released.install()
