"""Changes to the kernel's netdevs, RDMA devices and network namespaces."""
