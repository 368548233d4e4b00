"""The device-plugin API, which serves extended resources such as nvidia.com/rdma0."""
