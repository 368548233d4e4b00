"""The node's side of `kubectl rdma diagnose`: what some pods do with their NICs, on request."""
