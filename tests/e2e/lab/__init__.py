"""A Kubernetes cluster with real kernel RDMA devices, on one machine that has no RDMA hardware.

The control plane runs natively in a private network namespace. Each node is a QEMU guest with
kubelet, containerd and Soft-RoCE. `python -m tests.e2e.lab --help` lists the commands.
"""
