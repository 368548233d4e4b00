"""Whether a job's trouble is the network's, as `rdma-dra diagnose` says. It does no I/O."""
