"""A Kubernetes driver that gives pods RDMA NICs."""

__version__ = "0.2.0"
